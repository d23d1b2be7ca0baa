"""Tuned files: their shapes, names and formats, and the proof that one was used."""
