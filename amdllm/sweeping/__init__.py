"""`--multirun`: every point planned first, then run in turn on one Ray cluster, and ranked."""
