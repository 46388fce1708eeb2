"""Figures as words, tables and files."""
