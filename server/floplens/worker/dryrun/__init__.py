"""Runs a whole script on the virtual machine, until its steps repeat."""
