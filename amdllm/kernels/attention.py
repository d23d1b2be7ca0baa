"""Causal attention over sequences packed end to end.

Every back end takes queries as [tokens, heads, width], keys and values with those heads or a divisor of them, and
returns the shape of the queries.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

VARLEN_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # Not yet in torch 2.11.


@dataclass(frozen=True)
class Packing:
    offsets: Tensor  # int32: where each sequence starts, then where the last one ends.
    longest: int

    @classmethod
    def of(cls, offsets: Tensor) -> "Packing":
        return cls(offsets.int(), int(offsets.diff().max()))


# Query, key, value, packing, softmax scale, and the sliding window, which counts the token itself.
Attention = Callable[[Tensor, Tensor, Tensor, Packing, float, int | None], Tensor]


def backends_for(device: torch.device) -> dict[str, Attention]:
    """The back ends that may work on this device, the fastest first."""
    backends: dict[str, Attention] = {}
    if device.type != "cpu":
        if find_spec("flash_attn"):
            backends["flash-attn"] = _flash_attn
        backends["PyTorch varlen"] = _torch_varlen
    return backends | {"PyTorch SDPA": _padded_sdpa}


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    key, value = _unshare_heads(query, key, value)
    outputs = []
    for start, end in pairwise(packing.offsets.tolist()):
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key[start:end]) * scale
        scores = scores.masked_fill(~_visible(end - start, window, query.device), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[start:end]))
    return torch.cat(outputs)


def _flash_attn(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    bounds = (packing.offsets, packing.offsets, packing.longest, packing.longest)
    span = (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(query, key, value, *bounds, softmax_scale=scale, causal=True, window_size=span)


def _torch_varlen(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    options: dict = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if VARLEN_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = _unshare_heads(query, key, value)
    output = varlen_attn(
        query, key, value, packing.offsets, packing.offsets, packing.longest, packing.longest, **options
    )
    assert isinstance(output, Tensor), "no auxiliary output was requested"
    return output


def _padded_sdpa(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    """Pad on the right, where a causal mask hides the padding, for this one operation only."""
    real = torch.arange(packing.longest, device=query.device) < packing.offsets.diff()[:, None]

    def pad(packed: Tensor) -> Tensor:
        return packed.new_zeros(*real.shape, *packed.shape[1:]).index_put((real,), packed).transpose(1, 2)

    key, value = _unshare_heads(query, key, value)
    mask = _visible(packing.longest, window, query.device) if window else None
    output = scaled_dot_product_attention(pad(query), pad(key), pad(value), mask, is_causal=not window, scale=scale)
    return output.transpose(1, 2)[real]


def _unshare_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal.triu(1 - window) if window else causal
