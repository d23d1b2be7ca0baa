"""A narrow copy of a model, with random weights: the same layers and options, but small enough to run on a CPU."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from amdllm.models.loading import generator_class
from amdllm.models.size import FIELDS

HEADS, EXPERTS, VOCABULARY, WINDOW = 2, 2, 128, 4
MAX_PARAMETERS = 200_000_000
# What is not listed stays, above all the number of layers and the width of a head, on which other settings depend.
SMALL = {
    **dict.fromkeys((*FIELDS["experts"], *FIELDS["topk"]), EXPERTS),  # With all experts chosen, no rounding reroutes.
    **dict.fromkeys((*FIELDS["intermediate_size"], "intermediate_size_mlp", "ffn_dim", "n_inner"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), WINDOW),
    **dict.fromkeys(("n_group", "topk_group", "linear_num_key_heads", "num_global_key_value_heads"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "linear_num_value_heads": HEADS,
}
SMALL_TOWER = {"depth": 1, "num_hidden_layers": 1, "intermediate_size": 32, "deepstack_visual_indexes": []}
HEAD_NAMES, HIDDEN_NAMES = ("num_attention_heads", "num_heads", "n_head"), ("hidden_size", "n_embd")


def small_model(config: PretrainedConfig, trusts_code: bool) -> PreTrainedModel:
    small = type(config).from_dict(_narrowed(config))
    small.name_or_path = config.name_or_path
    small.dtype = small.get_text_config().dtype = torch.float32

    def build() -> PreTrainedModel:
        return generator_class(small).from_config(small, attn_implementation="eager", trust_remote_code=trusts_code)

    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            if (parameters := build().num_parameters()) > MAX_PARAMETERS:
                raise ValueError(f"its narrowest copy still has {parameters:,} parameters")
        with torch.device("cpu"):
            model = build().float().eval().requires_grad_(False)
    _randomise(model)
    return model


def _narrowed(config: PretrainedConfig) -> dict[str, Any]:
    settings, text = config.to_dict(), config.get_text_config()
    settings.pop("quantization_config", None)
    if text is config:
        return _narrowed_section(settings, SMALL)
    narrow_text = _narrowed_section(text.to_dict(), SMALL)
    for name in config.sub_configs:
        if getattr(config, name, None) is text:
            settings[name] = narrow_text
        elif settings.get(name):
            settings[name] = _narrowed_section(
                settings[name], SMALL_TOWER | {"out_hidden_size": narrow_text["hidden_size"]}
            )
    return settings


def _narrowed_section(settings: Mapping[str, Any], small: Mapping[str, Any]) -> dict[str, Any]:
    """Only what is set is changed, since an unset size may mean that the model lacks such a part."""
    changes = {name: value for name, value in small.items() if settings.get(name)}
    heads_name, hidden_name = (next(filter(settings.get, names), None) for names in (HEAD_NAMES, HIDDEN_NAMES))
    if heads_name and hidden_name:
        width = settings[hidden_name] // settings[heads_name]
        width = width if settings.get("head_dim") in (None, width) else 32
        changes |= {heads_name: HEADS, hidden_name: HEADS * width}
        if kv_heads := settings.get("num_key_value_heads"):
            changes["num_key_value_heads"] = HEADS if kv_heads == settings[heads_name] else 1
    for layer, own in (settings.get("per_layer_config") or {}).items():
        changes.setdefault("per_layer_config", {})[layer] = own | {name: changes[name] for name in own.keys() & changes}
    return {**settings, **changes}


def _randomise(model: PreTrainedModel) -> None:
    """Make every weight matter: a fresh model has norms of 1, sinks near 0 and logits too small to show a cap."""
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=random)
        weight.copy_(noise * weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3 + 0.1 * noise)
    model.get_output_embeddings().weight.mul_(8)
