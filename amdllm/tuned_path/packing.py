"""Have a transformers model take a batch as one row of sequences, packed end to end."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers import AttentionInterface, PretrainedConfig

from amdllm.kernels import gated_delta
from amdllm.kernels.attention import Attention, Packing
from amdllm.patches.transformers import GATED_DELTA_FORWARD
from amdllm.tuned_path.head import as_autocast

PACKED_ATTENTION = "amdllm_packed"


@dataclass
class Mixer:
    """The operations through which a packed batch's tokens interact.

    `packing` is the current batch's. It must stay until the backward pass has ended, which may run the layers again.
    """

    attention: Attention
    convolution: gated_delta.Convolution = gated_delta.plain_convolution
    rule: gated_delta.Rule = gated_delta.chunked_rule
    packing: Packing | None = None


def packed_implementations(config: PretrainedConfig) -> Mapping[str, str]:
    """The `attn_implementation` for `pack`. A vision or audio tower keeps SDPA."""
    text = config.get_text_config()
    own = {name: PACKED_ATTENTION if getattr(config, name, None) is text else "sdpa" for name in config.sub_configs}
    return own | {"": PACKED_ATTENTION}


def pack(wrapped: nn.Module, mixer: Mixer) -> None:
    """Give each layer the mixer. As an argument, it would not get through every family's or verl's forward passes."""
    module: Any
    for module in wrapped.modules():
        module.packed_mixer = mixer
        if type(module).__name__.endswith("GatedDeltaNet"):
            GATED_DELTA_FORWARD.set(partial(_gated_delta_forward, module), module)


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    if softcap or dropout:
        raise NotImplementedError("its attention has soft-capping or dropout")
    mixer, width = module.packed_mixer, value.shape[-1]
    # Under autocast, the rotary embedding can leave queries and keys in float32.
    value = as_autocast(value)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if width < query.shape[-1]:  # Latent attention has narrower values than flash attention takes.
        value = pad(value, (0, query.shape[-1] - width))
    output = mixer.attention(
        query, key, value, mixer.packing, scaling or query.shape[-1] ** -0.5, sliding_window, s_aux
    )
    return (output[..., :width] if width < output.shape[-1] else output)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def _gated_delta_forward(layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    mixer = layer.packed_mixer
    mixed, gate, rate, decay = (each.squeeze(0) for each in _projections(layer, hidden_states))
    mixed = gated_delta.convolve(mixer.convolution, mixed, layer.conv1d.weight.squeeze(1), mixer.packing)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (each.unflatten(-1, (layer.num_k_heads, -1)) for each in (query, key))
    if (group := layer.num_v_heads // layer.num_k_heads) > 1:
        query, key = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1)
    log_decay = -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)
    inputs = query, key, value.unflatten(-1, (layer.num_v_heads, -1)), log_decay, rate.sigmoid()
    output = gated_delta.recur(mixer.rule, inputs, mixer.packing)
    output = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.reshape(1, -1, layer.value_dim))


def _projections(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, the output's gate, and the logits of the learning rate and of the decay."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    # Qwen3-Next interleaves them by head.
    *mixed, gate, rate, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return torch.cat([each.flatten(2) for each in mixed], -1), gate, rate, decay
