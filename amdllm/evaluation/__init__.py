"""`amdllm evaluate`: models answer the same questions, and a scorer marks the answers."""
