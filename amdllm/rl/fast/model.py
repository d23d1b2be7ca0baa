"""Fit packed attention, the fused head and the fused layers to a transformers model.

No parameter is added, moved or renamed, so sharding, checkpoints and weight sync see the model that they expect.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig

from amdllm.kernels import layers
from amdllm.kernels.attention import Attention, Packing
from amdllm.kernels.head import Passes, fused_head
from amdllm.models.size import ARCHITECTURES
from amdllm.patches.transformers import MLP_FORWARD, MODEL_FORWARD, NORM_FORWARD, ROTARY

PACKED_ATTENTION = "amdllm_packed"
# The extra arguments of a forward pass travel as functions, because FSDP casts every tensor that it finds among them
# to the compute type, temperatures included.
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]
Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Targets:
    """The packed positions that predict a response token, with that token and its temperature."""

    positions: Tensor | slice
    labels: Tensor
    temperature: Tensor


def unsupported_reason(config: PretrainedConfig) -> str | None:
    if config.model_type not in ARCHITECTURES or not type(config).__module__.startswith("transformers.models."):
        return f"{type(config).__name__} is not among the architectures that it is tested on"
    if getattr(config, "attention_dropout", 0):
        return "the model has attention dropout"
    return None


def pack_attention(wrapped: nn.Module, attention: Attention, current_packing: Callable[[], Packing]) -> None:
    """Tell each layer of a model loaded with `PACKED_ATTENTION` how its batch is packed.

    This is a hook on the decoder because verl's own fused heads drop the arguments that they do not know.
    """

    def add_attend(_: nn.Module, args: tuple, inputs: dict) -> tuple[tuple, dict]:
        packing = current_packing()
        return args, inputs | {"attend": lambda q, k, v, scale, window: attention(q, k, v, packing, scale, window)}

    _parent_of("embed_tokens", wrapped).register_forward_pre_hook(add_attend, with_kwargs=True)


def score_with(passes: Passes, targets: Targets, config: PretrainedConfig) -> Score:
    """The `score` argument for the forward pass of a model given to `fuse_head`."""
    scale = 1 / (targets.temperature.clamp(min=1e-8) * getattr(config, "logits_scaling", 1.0))
    return lambda hidden, weight: fused_head(
        hidden.squeeze(0)[targets.positions], weight, targets.labels, scale, passes
    )


def fuse_head(wrapped: nn.Module) -> bool:
    """Let the model return (log-probability, entropy) when called with `score`. False if its head is not plain."""
    model = _parent_of("lm_head", wrapped)
    head: Any = getattr(model.lm_head, "module", model.lm_head)  # FSDP1 may have wrapped it.
    if type(head).forward is not nn.Linear.forward or head.bias is not None:
        return False
    head.forward = partial(_head_forward, head)
    MODEL_FORWARD.set(partial(_model_forward, model, model.forward), model)
    return True


def _parent_of(name: str, wrapped: nn.Module) -> Any:
    return next(module for module in wrapped.modules() if name in dict(module.named_children()))


def _model_forward(model: Any, plain_forward: Callable, *args: Any, score: Score | None = None, **inputs: Any) -> Any:
    if score is None:
        return plain_forward(*args, **inputs)
    inputs.pop("labels", None)  # PEFT passes it, as None.
    return model.lm_head(model.model(*args, **inputs).last_hidden_state, score=score)


def _head_forward(head: nn.Linear, hidden: Tensor, score: Score | None = None) -> Any:
    """Score inside the head's own forward, which is the only time that FSDP holds its whole weight."""
    return nn.Linear.forward(head, hidden) if score is None else score(hidden, head.weight)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, the rotary embedding can leave queries and keys in float32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def fuse_layers(wrapped: nn.Module, kinds: Collection[str] = ("RMSNorm", "SwiGLU")) -> None:
    """Replace the forward pass of each layer of these kinds."""
    module: Any
    for module in wrapped.modules():
        if "RMSNorm" in kinds and type(module).__name__.endswith("RMSNorm"):
            NORM_FORWARD.set(partial(_norm_forward, module, module.forward), module)
        elif "SwiGLU" in kinds and type(module).__name__.endswith("MLP") and _is_swiglu(module):
            MLP_FORWARD.set(partial(_mlp_forward, module), module)


def fused_rotary(config: Any) -> AbstractContextManager:
    """Use the fused rotary embedding inside this block, which must span the backward pass under checkpointing."""
    modeling = sys.modules[type(config).__module__.replace(".configuration_", ".modeling_")]
    return ROTARY.replaced(partial(_rotate, ROTARY.get(modeling)), modeling)


def _is_swiglu(mlp: Any) -> bool:
    return hasattr(mlp, "gate_proj") and mlp.config.hidden_act in ("silu", "swish")


def _norm_forward(norm: Any, plain_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:
        return plain_forward(hidden)
    return layers.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(layers.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _rotate(plain: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if len(query) > 1 or cos.shape[-1] != query.shape[-1]:  # A padded batch, or only part of each head rotates.
        return plain(query, key, cos, sin)
    # Not heads[0], whose backward pass copies its gradient into zeros.
    rotated = (layers.rotary(heads.squeeze(0).transpose(0, 1), cos[0], sin[0]) for heads in (query, key))
    return tuple(heads.transpose(0, 1)[None] for heads in rotated)
