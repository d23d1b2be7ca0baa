"""RMSNorm, SwiGLU and the rotary embedding, each in one pass over memory where transformers takes up to eight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm by PyTorch's own fused kernel."""
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def reference_rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return weight * hidden / (hidden.square().mean(-1, keepdim=True) + epsilon).sqrt()


def offset_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm that multiplies by 1 + `weight`, as Gemma 3's does. The sum is in float32, to keep a small weight."""
    return _OffsetNorm.apply(hidden.contiguous(), weight.contiguous(), epsilon)


def reference_offset_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return reference_rms_norm(hidden, 1 + weight, epsilon)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _Swiglu.apply(gate.contiguous(), up.contiguous())


def reference_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, width]. `cos` and `sin` are [tokens, width], with both halves alike."""
    return _Rotary.apply(heads.contiguous(), cos.contiguous(), sin.contiguous())


def reference_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def _triton() -> Any:
    """Import the Triton kernels late, since a machine without a GPU may lack Triton."""
    from amdllm.kernels import layers_triton

    return layers_triton


class _OffsetNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(hidden, weight)
        return _triton().offset_norm(hidden, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        d_hidden, d_weight = _triton().offset_norm_gradients(*ctx.saved_tensors, d_output.contiguous(), ctx.epsilon)
        return d_hidden, d_weight, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _triton().swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        return _triton().swiglu_gradients(*ctx.saved_tensors, d_output.contiguous())


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _triton().rotate(heads, cos, sin, direction=1.0)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return _triton().rotate(d_output.contiguous(), *ctx.saved_tensors, direction=-1.0), None, None
