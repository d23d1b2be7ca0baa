"""RLHF on AMD Instinct GPUs, with verl, vLLM and Ray."""

__version__ = "0.1.0"
