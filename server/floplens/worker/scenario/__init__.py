"""Builds a scenario's model and input, and runs one step of it."""
