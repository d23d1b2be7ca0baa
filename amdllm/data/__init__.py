"""Prompts, in the rows that verl reads."""
