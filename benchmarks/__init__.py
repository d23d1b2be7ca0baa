"""Measurements. Each script starts with its command and method."""
