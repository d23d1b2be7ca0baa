"""The fused norm, SwiGLU and rotary embedding, fitted to a transformers model. Its parameters stay as they are."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn

from amdllm.kernels import layers


def fuse_layers(wrapped: nn.Module) -> None:
    """Experts keep transformers' code."""
    module: Any
    for module in wrapped.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_norm_forward, module, module.forward)
        elif type(module).__name__.endswith("MLP") and _is_swiglu(module):
            module.forward = partial(_mlp_forward, module)


def fused_rotary(config: Any) -> AbstractContextManager:
    """Attention calls a function of its Python module. Under checkpointing, so does the backward pass."""
    modeling = sys.modules[type(config).__module__.replace(".configuration_", ".modeling_")]
    return mock.patch.object(modeling, "apply_rotary_pos_emb", partial(_rotate, modeling.apply_rotary_pos_emb))


def _is_swiglu(mlp: Any) -> bool:
    return hasattr(mlp, "gate_proj") and mlp.config.hidden_act in ("silu", "swish")


def _norm_forward(norm: Any, plain_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:
        return plain_forward(hidden)
    return layers.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(layers.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _rotate(plain: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if len(query) > 1 or cos.shape[-1] != query.shape[-1]:  # A padded batch, or only part of each head turns.
        return plain(query, key, cos, sin)
    # Not heads[0], whose backward pass copies its gradient into zeros.
    turned = (layers.rotary(heads.squeeze(0).transpose(0, 1), cos[0], sin[0]) for heads in (query, key))
    return tuple(heads.transpose(0, 1)[None] for heads in turned)
