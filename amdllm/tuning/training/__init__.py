"""Tune the tiles of the trainer's experts kernels."""
