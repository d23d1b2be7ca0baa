"""Searching kernel configs on a pool of Ray actors."""
