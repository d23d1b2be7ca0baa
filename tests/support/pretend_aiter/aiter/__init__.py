"""A stand-in for the parts of aiter 0.1.19 that amdllm calls. It runs no kernel of aiter's."""
