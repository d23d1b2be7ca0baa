"""Reward functions, in verl's signature."""
