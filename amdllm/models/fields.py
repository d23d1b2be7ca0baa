"""Sizes in a config.json, whatever the family calls them and however it nests them."""

from collections.abc import Iterator, Mapping
from typing import Any

# What the families call each size, the most particular name first.
FIELDS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "num_routed_experts"),
    "topk": (
        "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k", "moe_topk",
        "moe_k", "num_selected_experts",
    ),
    "intermediate_size": (
        "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size",
        "ffn_hidden_size", "intermediate_size",
    ),
    "hidden_size": ("moe_latent_size", "hidden_size", "d_model"),
}  # fmt: skip
TEXT_SECTIONS = ("text_config", "thinker_config", "language_config", "llm_config", "ffn_config")


def text_sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The section that counts the experts, then those around it. A vision tower's sizes are never among them."""

    def chains(section: Mapping[str, Any], outer: list) -> Iterator[list[Mapping[str, Any]]]:
        for name in TEXT_SECTIONS:
            if isinstance(section.get(name), Mapping):
                yield from chains(section[name], [section, *outer])
        yield [section, *outer]

    found = list(chains(config, []))
    return next((chain for chain in found if first_size(chain[:1], FIELDS["experts"])), found[0])


def first_size(sections: list[Mapping[str, Any]], fields: tuple[str, ...]) -> Any:
    for value in (section.get(field) for section in sections for field in fields):
        size = value[0] if isinstance(value, list) and value else value  # Some families give one for each layer.
        if isinstance(size, str) and size.strip().isdecimal():
            size = int(size)
        if isinstance(size, int | float) and size >= 1 and size % 1 == 0:
            return int(size)
    return None


def first_value(sections: list[Mapping[str, Any]], *fields: str) -> Any:
    return next((section[field] for section in sections for field in fields if section.get(field)), None)
