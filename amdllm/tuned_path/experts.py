"""Run a transformers model's experts on the fused kernels, through transformers' experts interface."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from amdllm.kernels.choice import Chooser
from amdllm.kernels.contenders import PLAIN, experts_contenders
from amdllm.kernels.experts import fused_experts
from amdllm.kernels.experts_tiles import Tiles, nearest_tiles
from amdllm.models.size import expert_count, model_size
from amdllm.patches.transformers import GRANITE_EXPERTS_FORWARD, has_default_gate
from amdllm.tuned_path.head import as_autocast, transformers_model
from amdllm.tuned_path.layers import is_silu

IMPLEMENTATION = "amdllm_fused"
WITH_TUNED_TILES = "fused, with tuned tiles"
# A config for each GEMM, by the number of tokens.
TunedConfigs = Mapping[int, Mapping[str, Mapping[str, int]]]


def choose_experts(wrapped: nn.Module, chooser: Chooser, configs: TunedConfigs) -> str | None:
    """Fuse the model's experts if that is right and no slower. Returns what runs them, or None if it has none."""
    model = transformers_model(wrapped)
    if not (layers := expert_layers(model)) or not expert_count(model.config.to_dict()):
        return None
    if reason := next(filter(None, map(_unsupported_reason, layers)), None):
        chooser.notices.append(f"tuned_path.fused_experts falls back: {reason}.")
        return "transformers"
    size, is_16_bit = model_size(model.config.to_dict()), chooser.sizes.dtype.itemsize == 2
    tuned = {tokens: Tiles.of(each) for tokens, each in configs.items() if is_16_bit}
    contenders = experts_contenders(chooser.sizes, size.experts, size.topk, size.expert_width, tuned)
    if chooser.choose("The experts kernel", contenders, size.experts, size.topk, size.expert_width, configs) == PLAIN:
        return "transformers"
    fuse_experts(model, tuned)
    return WITH_TUNED_TILES if tuned else "fused"


def expert_layers(model: nn.Module) -> list[Any]:
    """The modules that hold each layer's experts."""
    return [module for module in model.modules() if hasattr(module, "is_concatenated") or _is_old_granite(module)]


def fuse_experts(model: PreTrainedModel, tuned: Mapping[int, Tiles]) -> None:
    for layer in expert_layers(model):
        layer.tuned_tiles = tuned
        if _is_old_granite(layer):
            GRANITE_EXPERTS_FORWARD.set(partial(_old_granite_forward, layer), layer)
    model.set_experts_implementation(IMPLEMENTATION)


def _unsupported_reason(layer: Any) -> str | None:
    if _is_old_granite(layer):
        return None if is_silu(layer.activation) else "their activation is not SiLU"
    if layer.has_bias:
        return "they have biases"
    if not (layer.has_gate and has_default_gate(layer) and is_silu(layer.act_fn)):
        return "their activation is not SwiGLU"
    return "their weights have another layout" if layer.is_transposed or not layer.is_concatenated else None


def _experts_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _run(layer, hidden_states, top_k_weights, layer.gate_up_proj, layer.down_proj, top_k_index)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)


def _run(layer: Any, hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    gate_up, down, tiles = as_autocast(gate_up), as_autocast(down), nearest_tiles(layer.tuned_tiles, len(hidden))
    return fused_experts(hidden.to(down.dtype), weights, gate_up, down, chosen, tiles).to(hidden.dtype)


def _is_old_granite(module: nn.Module) -> bool:
    """Whether this is Granite's block as it was before it had the experts interface, which is so in 26.09."""
    return type(module).__name__ == "GraniteMoeMoE" and hasattr(module, "input_linear")


def _old_granite_forward(block: Any, inputs: Tensor) -> Tensor:
    hidden = inputs.flatten(0, -2)
    logits, chosen = block.router.layer(hidden).float().topk(block.router.top_k, dim=-1)
    matrices = block.input_linear.weight, block.output_linear.weight
    return _run(block, hidden, logits.softmax(-1).type_as(hidden), *matrices, chosen).view_as(inputs)
