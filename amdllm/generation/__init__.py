"""Generation with transformers, for machines where vLLM does not run."""
