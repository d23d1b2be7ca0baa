"""Run a transformers model's norms, SwiGLU and rotary embedding on fused kernels."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from amdllm.kernels import layers
from amdllm.patches.transformers import MLP_FORWARD, NORM_FORWARD, ROTARY
from amdllm.tuned_path.head import as_autocast, transformers_model


@dataclass(frozen=True)
class Operations:
    norm: Callable[[Tensor, Tensor, float], Tensor] = layers.rms_norm
    offset_norm: Callable[[Tensor, Tensor, float], Tensor] = layers.offset_norm
    swiglu: Callable[[Tensor, Tensor], Tensor] = layers.swiglu
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = layers.rotary


FUSED = Operations()
WITHOUT_TRITON = Operations(
    layers.rms_norm, layers.reference_offset_norm, layers.reference_swiglu, layers.reference_rotary
)


def fuse_layers(wrapped: nn.Module, kinds: Collection[str], offset_norm: bool, operations: Operations = FUSED) -> int:
    """Replace the forward pass of the text model's layers of these kinds, and return how many there are."""
    count = 0
    module: Any
    for module in transformers_model(wrapped).get_decoder().modules():
        name = type(module).__name__
        if "RMSNorm" in kinds and name.endswith("RMSNorm") and hasattr(module, "weight"):
            NORM_FORWARD.set(partial(_norm_forward, operations, offset_norm, module, module.forward), module)
        elif (
            {"RMSNorm", "SwiGLU"} <= {*kinds} and name.endswith("RMSNormGated") and hasattr(module, "variance_epsilon")
        ):
            NORM_FORWARD.set(partial(_gated_norm_forward, operations, module, module.forward), module)
        elif "SwiGLU" in kinds and name.endswith("MLP") and hasattr(module, "gate_proj") and _gates_by_silu(module):
            MLP_FORWARD.set(partial(_mlp_forward, operations, module), module)
        else:
            continue
        count += 1
    return count


def fused_rotary(wrapped: nn.Module, operations: Operations = FUSED) -> AbstractContextManager:
    """Use the fused rotary embedding inside this block, which must span the backward pass under checkpointing."""
    config = transformers_model(wrapped).config.get_text_config()
    modeling = sys.modules[type(config).__module__.replace(".configuration_", ".modeling_")]
    return ROTARY.replaced(partial(_rotate, operations, ROTARY.get(modeling)), modeling)


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def _gates_by_silu(mlp: Any) -> bool:
    return is_silu(getattr(mlp, "act_fn", None))


def _norm_forward(operations: Operations, has_offset: bool, norm: Any, plain: Callable, hidden: Tensor) -> Tensor:
    states, weight = as_autocast(hidden), as_autocast(norm.weight)
    if states.dtype != weight.dtype or weight.dim() > 1:
        return plain(hidden)
    epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return (operations.offset_norm if has_offset else operations.norm)(states, weight, epsilon)


def _gated_norm_forward(operations: Operations, norm: Any, plain: Callable, hidden: Tensor, gate: Tensor) -> Tensor:
    if hidden.dtype != (weight := as_autocast(norm.weight)).dtype:
        return plain(hidden, gate)
    return operations.swiglu(gate, operations.norm(hidden, weight, norm.variance_epsilon))


def _mlp_forward(operations: Operations, mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(operations.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _rotate(
    operations: Operations, plain: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    if len(query) > 1 or cos.shape[-1] != query.shape[-1]:  # A padded batch, or only part of each head rotates.
        return plain(query, key, cos, sin)
    # Not heads[0], whose backward pass copies its gradient into zeros.
    rotated = (operations.rotary(heads.squeeze(0).transpose(0, 1), cos[0], sin[0]) for heads in (query, key))
    return tuple(heads.transpose(0, 1)[None] for heads in rotated)
