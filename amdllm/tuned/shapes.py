"""One rank's share of a mixture-of-experts layer, from a model's config.json."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from amdllm.problems import refusal
from amdllm.tuned.weights import Weights, named_weights, stored_weights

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


@dataclass(frozen=True)
class MoeShape:
    E: int  # Experts on this rank.
    N: int  # This rank's part of an expert's intermediate size.
    K: int  # The hidden size.
    topk: int
    routed_over: int  # Experts on all ranks together.
    weights: Weights
    gated: bool = True

    @property
    def up_features(self) -> int:
        return 2 * self.N if self.gated else self.N

    def as_json(self) -> dict[str, Any]:
        weights = self.weights
        return {
            "E": self.E, "N": self.N, "K": self.K, "topk": self.topk,
            "dtype": weights.dtype, "block_shape": weights.block_list,
            "per_channel": weights.per_channel, "zero_points": weights.has_zero_points,
            "activations": weights.activations,
            "routed_over": self.routed_over, "gated": self.gated,
        }  # fmt: skip

    def __str__(self) -> str:
        share = f" of {self.routed_over}" if self.routed_over != self.E else ""
        return f"E={self.E}{share}, N={self.N}, K={self.K}, top-{self.topk}, {self.weights}"


def whole_layer(config: Mapping[str, Any], given: Mapping[str, Any], model: str) -> MoeShape:
    """`given` holds the user's `tune` keys, which win over `config`."""
    sections = _sections_from_the_experts_outwards(config)
    sizes = {name: given.get(name) or _first_size(sections, fields) for name, fields in FIELDS.items()}
    if (sizes["experts"] or 0) < 2:
        message = f"{model} is a dense model: its config.json names no experts, so it never runs the fused-MoE kernel."
        raise refusal(message, "model", fix="name a mixture-of-experts model, or give tune.experts=COUNT if it is one")
    for name, size in sizes.items():
        if size is None:
            message = f"The config.json of {model} has none of {', '.join(FIELDS[name])}."
            raise refusal(message, f"tune.{name}", fix=f"tune.{name}=SIZE")
    if sizes["topk"] > sizes["experts"]:
        message = f"A token cannot choose {sizes['topk']} of {sizes['experts']} experts."
        raise refusal(message, "tune.topk", "tune.experts", fix=f"tune.topk={sizes['experts']} or less")

    activations = "float16" if _first(sections, "dtype", "torch_dtype") == "float16" else "bfloat16"
    if given.get("dtype"):
        weights = named_weights(given["dtype"], activations)
    else:
        weights = stored_weights(_first(sections, "quantization_config", "compression_config"), activations, model)
    if given.get("block_shape") is not None:
        weights = weights.with_blocks(given["block_shape"])
    gated = _first(sections, "mlp_hidden_act") != "relu2"
    experts = sizes["experts"]
    return MoeShape(experts, sizes["intermediate_size"], sizes["hidden_size"], sizes["topk"], experts, weights, gated)


def shard(layer: MoeShape, ranks: int, expert_parallel: bool) -> MoeShape:
    """Expert parallelism deals whole experts out. Without it, every expert is cut into slices."""
    what, size = ("experts", layer.E) if expert_parallel else ("intermediate features", layer.N)
    if size % ranks:
        fits = max(count for count in range(1, ranks) if size % count == 0)
        raise refusal(f"{size} {what} do not split evenly over {ranks} ranks.", "tune.tp", fix=f"tune.tp={fits}")
    part = replace(layer, E=size // ranks) if expert_parallel else replace(layer, N=size // ranks)
    return replace(part, weights=part.weights.fitted_to(part.N, part.K))


def _sections_from_the_experts_outwards(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The section that counts the experts, then those around it. A vision tower's sizes are never among them."""

    def chains(section: Mapping[str, Any], outer: list) -> Iterator[list[Mapping[str, Any]]]:
        for name in TEXT_SECTIONS:
            if isinstance(section.get(name), Mapping):
                yield from chains(section[name], [section, *outer])
        yield [section, *outer]

    found = list(chains(config, []))
    return next((chain for chain in found if _first_size(chain[:1], FIELDS["experts"])), found[0])


def _first_size(sections: list[Mapping[str, Any]], fields: tuple[str, ...]) -> Any:
    for value in (section.get(field) for section in sections for field in fields):
        size = value[0] if isinstance(value, list) and value else value  # Some families give one for each layer.
        if isinstance(size, str) and size.strip().isdecimal():
            size = int(size)
        if isinstance(size, int | float) and size >= 1 and size % 1 == 0:
            return int(size)
    return None


def _first(sections: list[Mapping[str, Any]], *fields: str) -> Any:
    return next((section[field] for section in sections for field in fields if section.get(field)), None)
