"""What stock verl calls in causal-conv1d, for a machine that lacks it. This runs amdllm's own kernel.

Without the package, verl would convolve each sequence of a packed batch on its own.
"""

import torch
from torch import Tensor

from amdllm.kernels.gated_delta import ReceptiveFields, fused_convolution

causal_conv1d_update = None  # transformers imports it, and training never calls it.


def causal_conv1d_fn(x: Tensor, weight: Tensor, bias: None, activation: str, seq_idx: Tensor) -> Tensor:
    """`x` is [1, channels, tokens], and `seq_idx` has the number of each token's sequence."""
    if bias is not None or activation != "silu":
        raise NotImplementedError("The stand-in has only Qwen3.5's convolution.")
    inputs, sequences = x.mT.squeeze(0), seq_idx.squeeze(0)
    rows, lags = (torch.arange(count, dtype=torch.int32, device=x.device) for count in (len(inputs), weight.shape[1]))
    earlier, firsts = rows - lags[:, None], torch.searchsorted(sequences, sequences)
    return fused_convolution(inputs, weight, ReceptiveFields(earlier.masked_fill_(earlier < firsts, -1))).T[None]
