"""A training run's model as a Hugging Face folder, with the files that deploy it."""
