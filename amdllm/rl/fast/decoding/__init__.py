"""A faster decode step in vLLM's V2 model runner: attention, sampling, and speculation with no draft model."""
