"""`tuned_path.quick_start` and `tuned_path.quick_steps`: less waiting around the same work."""
