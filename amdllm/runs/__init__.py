"""The run folder, and what a person sees of a run."""
