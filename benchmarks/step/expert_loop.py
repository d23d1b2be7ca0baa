"""Importing this makes transformers run one GEMM for each expert, as PyTorch's grouped GEMM does on ROCm."""

from transformers.integrations import moe

moe._can_use_grouped_mm = lambda *_: False
