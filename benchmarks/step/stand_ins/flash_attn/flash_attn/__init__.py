"""What stock verl and transformers call in flash-attn, for a machine that lacks it.

PyTorch's `varlen_attn` runs PyTorch's own copy of the FlashAttention-2 kernels. So stock verl takes its usual path,
with the same kernels.
"""

import inspect
import sys
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

__version__ = "2.8.3"
SHARING = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

flash_attn_with_kvcache = None  # transformers imports it, and training never calls it.


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    return_attn_probs: bool = False,
) -> Tensor:
    if not _takes_shared_heads(q.shape[1], k.shape[1], q.shape[2], q.dtype, q.device):
        k, v = _repeated(q, k), _repeated(q, v)
    bounds = (cu_seqlens_q.int(), cu_seqlens_k.int(), int(max_seqlen_q), int(max_seqlen_k))
    window = (window_size[0], 0 if causal else window_size[1])
    log_sum = AuxRequest(lse=return_attn_probs)
    return varlen_attn(q, k, v, *bounds, scale=softmax_scale, window_size=window, return_aux=log_sum, **SHARING)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    offsets = [torch.arange(len(rows) + 1, device=q.device) * rows.shape[1] for rows in (q, k)]
    packed = [rows.flatten(0, 1) for rows in (q, k, v)]
    output = flash_attn_varlen_func(*packed, *offsets, q.shape[1], k.shape[1], softmax_scale, causal, window_size)
    return output.unflatten(0, q.shape[:2])


def _repeated(query: Tensor, shared: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)


@cache
def _takes_shared_heads(heads: int, shared_heads: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """flash-attn does not copy shared key heads. torch 2.11 does not promise as much, so its kernel is tried."""
    random = torch.Generator(device).manual_seed(0)
    offsets = torch.tensor([0, 37, 200], dtype=torch.int32, device=device)
    query, key, value, upstream = (
        torch.randn(200, count, width, dtype=dtype, device=device, generator=random).requires_grad_()
        for count in (heads, shared_heads, shared_heads, heads)
    )

    def results(keys: Tensor, values: Tensor) -> list[Tensor]:
        output = varlen_attn(query, keys, values, offsets, offsets, 163, 163, window_size=(-1, 0), **SHARING)
        return [output, *torch.autograd.grad(output, (query, key, value), upstream.detach())]

    # The hooks hide these tensors from a gradient checkpoint around the caller.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        expected = results(_repeated(query, key), _repeated(query, value))
        try:
            pairs = zip(results(key, value), expected, strict=True)
            agrees = all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in pairs)
        except (RuntimeError, ValueError):
            agrees = False
    if not agrees:
        print("The flash_attn stand-in must copy shared key heads, which flash-attn would not.", file=sys.stderr)
    return agrees
