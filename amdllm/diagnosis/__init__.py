"""`amdllm doctor`: find what is wrong with a machine or a cluster before a job does."""
