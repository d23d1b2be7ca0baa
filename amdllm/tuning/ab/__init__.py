"""Real vLLM engines with and without tuned files, in turns."""
