"""A model's sizes from its config.json, and the parameters, KV cache and activations that follow from them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from amdllm.models.families import family_of

# The names that config.json files use for each size, the most specific first.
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
SLOT_INDEX_BYTES = 24  # For each of a token's experts: its number, its weight and its place in their order.
TEXT_SECTIONS = ("text_config", "thinker_config", "language_config", "llm_config", "ffn_config")

MAX_FLASH_WIDTH = 256  # Of a head. Layers with wider ones, such as Gemma 4's global ones, use SDPA.
DELTA_CHUNK = 64  # The delta rule keeps a square of this side for each chunk of tokens and each head.


@dataclass(frozen=True)
class GatedDelta:
    """The layers of a hybrid model that have a recurrent state in place of attention."""

    layers: int
    key_heads: int
    heads: int
    key_width: int  # Of a head, as is the next.
    value_width: int
    taps: int

    @property
    def channels(self) -> int:
        """The width of the convolution, which covers queries, keys and values."""
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_width, self.value_width

    @property
    def state_bytes(self) -> int:
        """What all of these layers keep of a sequence while it is generated."""
        return 4 * self.layers * (self.heads * self.key_width * self.value_width + self.channels * self.taps)

    def parameters(self, hidden: int) -> int:
        return hidden * (self.channels + 2 * self.heads * (self.value_width + 1)) + self.channels * self.taps

    def saved_bytes(self, value_bytes: int, fused: bool) -> int:
        """With flash-linear-attention's kernels. Unless it is fused, the gated norm keeps three copies in float32."""
        of_head = (2 * self.key_width + 5 * self.value_width + DELTA_CHUNK) * value_bytes
        return self.channels * value_bytes + self.heads * (of_head + (0 if fused else 12 * self.value_width))


@dataclass(frozen=True)
class VisionTower:
    parameters: int = 0  # All of these are 0 if its config has unknown names.
    layers: int = 0
    hidden: int = 0
    inner: int = 0
    patches: int = 0  # That make one of the text model's tokens.

    def saved_bytes(self, value_bytes: int, is_checkpointed: bool) -> int:
        """What the backward pass needs of one of an image's tokens."""
        layer = 10 * self.hidden + 3 * self.inner
        return (
            self.patches * value_bytes * (self.layers * self.hidden + layer if is_checkpointed else self.layers * layer)
        )


@dataclass(frozen=True)
class ModelSize:
    """The sizes of the text model, and of any vision tower. Where layers differ, a layer's size is their mean."""

    family: str  # The text model's `model_type`.
    layers: int
    hidden: int
    vocabulary: int
    is_tied: bool
    positions: int | None
    heads: int
    kv_heads: int
    query_width: int  # Over all heads, as are the next two.
    kv_width: int
    cached_width: int  # What the KV cache keeps of a token, in one layer.
    attention_parameters: int  # In one layer.
    dense_width: int
    experts: int = 0
    expert_layers: int = 0
    expert_width: int = 0
    shared_width: int = 0
    topk: int = 0
    delta: GatedDelta | None = None
    tower: VisionTower | None = None
    layer_embedding_width: int = 0  # Gemma 4's small models also embed each token for each layer.
    fp8_block: int | None = None  # The side of the blocks that share a scale, in a checkpoint that has them.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_tested(self) -> bool:
        """Whether these formulas are known to describe the model."""
        return family_of(str(self.config.get("model_type"))).is_tested

    @property
    def attention_layers(self) -> int:
        return self.layers - (self.delta.layers if self.delta else 0)

    def heads_split(self, ranks: int) -> bool:
        """Whether the heads divide over the ranks. KV heads are replicated if there are fewer than ranks."""
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def layer_parameters(self) -> int:
        """The parameters of the largest layer."""
        return self._layer_parameters(has_experts=self.expert_layers > 0)

    def parameters(self, with_head: bool = True) -> int:
        layers = self.expert_layers * self._layer_parameters(True)
        layers += (self.layers - self.expert_layers) * self._layer_parameters(False)
        layers += self.layers * self.layer_embedding_width * (self.vocabulary + 3 * self.hidden)
        tower = self.tower.parameters if self.tower else 0
        return layers + tower + self.embedding_parameters * (2 if with_head and not self.is_tied else 1)

    def adapter_parameters(self, rank: int) -> int:
        """The parameters of LoRA on every linear layer but the experts, which is the most that the plan derives."""
        attention = 4 * self.hidden + 2 * self.query_width + 2 * self.kv_width
        dense = (self.layers - self.expert_layers) * 3 * (self.hidden + self.dense_width)
        return rank * (self.layers * attention + dense)

    @property
    def has_latent_attention(self) -> bool:
        return self.cached_width != 2 * self.kv_width

    def cache_bytes(self, ranks: int, value_bytes: int) -> int:
        """The KV cache of one token on one rank. MLA's latent cache is replicated on every rank."""
        shards = 1 if self.has_latent_attention else min(ranks, self.kv_heads)
        return self.attention_layers * self.cached_width * value_bytes // shards

    def state_tokens(self, ranks: int, value_bytes: int) -> int:
        """The tokens whose keys and values, in one layer on one rank, are as large as a layer's recurrent state."""
        if not (self.delta and self.attention_layers):
            return 0
        state_bytes = 4 if first_value(text_sections(self.config), "mamba_ssm_dtype") == "float32" else value_bytes
        state = state_bytes * math.prod(self.delta.state_shape) // ranks
        return state * self.attention_layers // self.cache_bytes(ranks, value_bytes)

    def saved_bytes(self, value_bytes: int, fused: bool, fused_experts: bool) -> int:
        """What the backward pass needs of one token in one layer.

        Unless they are fused, a norm keeps its input once more, in float32, and SwiGLU the gate's activation.
        """
        family = family_of(self.family)
        keeps_normed = family.float_norm or (family.offset_norm and not fused)
        norm_input = value_bytes * (1 + keeps_normed) + (0 if fused else 4)
        count = 2 + family.post_norms + family.expert_norms * bool(self.experts) + bool(self.layer_embedding_width)
        norms = self.hidden * (2 * value_bytes + count * norm_input)
        attention = (
            2 * (self.query_width + self.kv_width) + 3 * self.query_width * family.gated_attention
        ) * value_bytes
        if family.qk_norm:
            attention += (self.query_width + self.kv_width) * norm_input
        if self.delta:
            recurrent = self.delta.layers * self.delta.saved_bytes(value_bytes, fused)
            attention = (self.attention_layers * attention + recurrent) // self.layers
        if not self.expert_layers:
            return norms + attention + (3 if fused and self.has_swiglu else 4) * self.dense_width * value_bytes
        # transformers also keeps the copies of a token to and from its experts.
        slot = 2 * self.expert_width if fused_experts else 4 * self.expert_width + 3 * self.hidden
        slot += 4 * self.expert_width * family.expert_bias  # gpt-oss also clamps and shifts its gate.
        router = 4 * self.experts + SLOT_INDEX_BYTES * self.topk
        return norms + attention + router + (self.topk * slot + 4 * self.shared_width) * value_bytes

    def update_bytes(self, value_bytes: int, fused: bool, fused_experts: bool, checkpointed: bool) -> tuple[int, int]:
        """For one token: what the forward pass keeps in all layers, and what one layer's backward pass adds to that."""
        saved = self.saved_bytes(value_bytes, fused, fused_experts)
        in_flight = self.in_flight_bytes(value_bytes, fused_experts)
        if checkpointed:
            return self.layers * self.hidden * value_bytes, saved + in_flight
        return self.layers * saved, in_flight

    def in_flight_bytes(self, value_bytes: int, fused_experts: bool) -> int:
        """The gradients of one token that a layer's backward pass holds at once."""
        if self.expert_layers and fused_experts:
            return (self.topk * max(self.hidden, self.expert_width) + 2 * self.shared_width) * value_bytes
        return 2 * self.active_width * value_bytes

    def working_bytes(self, value_bytes: int, fused_experts: bool) -> int:
        """The peak activations of one token in a layer that saves nothing for the backward pass."""
        if self.expert_layers and fused_experts:
            feed_forward = max(self.topk * (self.expert_width + self.hidden), 3 * self.shared_width)
        else:
            feed_forward = 3 * self.active_width + (self.topk * 2 * self.hidden if self.expert_layers else 0)
        return (feed_forward + 4 * self.hidden) * value_bytes

    @property
    def has_sliding_window(self) -> bool:
        text = self.config.get("text_config") or self.config
        return bool(text.get("sliding_window") and text.get("use_sliding_window", True))

    @property
    def has_swiglu(self) -> bool:
        return first_value(text_sections(self.config), "hidden_activation", "hidden_act") in (None, "silu", "swish")

    @property
    def active_width(self) -> int:
        return self.topk * self.expert_width + self.shared_width if self.expert_layers else self.dense_width

    def _layer_parameters(self, has_experts: bool) -> int:
        width = self.experts * self.expert_width + self.shared_width if has_experts else self.dense_width
        return self.attention_parameters + self.hidden * (3 * width + 2 + self.experts * has_experts)


def model_size(config: Mapping[str, Any]) -> ModelSize:
    """Read the sizes from a config. Raises LookupError with the name of one that it lacks."""
    sections = text_sections(config)
    family = str(first_value(sections, "model_type") or "")
    sections.append(family_of(family).defaults)

    def size(*names: str, default: int | None = None) -> int:
        found = first_size(sections, names) or default
        if found is None:
            raise LookupError(names[0])
        return found

    hidden, layers = size("hidden_size", "d_model", "n_embd"), size("num_hidden_layers", "n_layers", "n_layer")
    heads = size("num_attention_heads", "n_heads", "n_head")
    kv_heads, head_width = size("num_key_value_heads", default=heads), size("head_dim", default=hidden // heads)
    query_width, kv_width = heads * head_width, kv_heads * head_width
    cached_width, attention = 2 * kv_width, 2 * hidden * (query_width + kv_width)
    attention += hidden * query_width * family_of(family).gated_attention
    if global_width := global_head_width(sections):
        attention = _mean_with_global_layers(sections, attention, hidden * global_width, heads, kv_heads, layers)
    if delta := _gated_delta(sections, layers):
        attention = ((layers - delta.layers) * attention + delta.layers * delta.parameters(hidden)) // layers
    if latent := size("kv_lora_rank", default=0):
        rotary, plain, value = size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim")
        query_width, kv_width, cached_width = heads * (rotary + plain), heads * (rotary + plain), latent + rotary
        query_rank = size("q_lora_rank", default=0)
        attention = (hidden + query_width) * query_rank if query_rank else hidden * query_width
        attention += hidden * cached_width + latent * heads * (plain + value) + heads * value * hidden

    mixture: dict[str, Any] = {}
    if (experts := size(*FIELDS["experts"], default=0)) > 1:
        width = size(*FIELDS["intermediate_size"])
        shared = size("n_shared_experts", "num_shared_experts", default=0) * width
        shared += size("intermediate_size") if first_value(sections, "enable_moe_block") else 0
        every = size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
        mixture = {
            "experts": experts, "expert_width": width, "topk": size(*FIELDS["topk"], default=1),
            "shared_width": size("shared_expert_intermediate_size", "shared_intermediate_size", default=shared),
            "expert_layers": max(layers - size("first_k_dense_replace", default=0), 0) // every,
        }  # fmt: skip
    quantisation = first_value(sections, "quantization_config")
    ties = [section["tie_word_embeddings"] for section in sections if "tie_word_embeddings" in section]
    return ModelSize(
        family, layers, hidden, size("vocab_size"), bool(ties and ties[0]),
        first_size(sections, ("max_position_embeddings", "n_positions")), heads, kv_heads, query_width, kv_width,
        cached_width, attention, size("intermediate_size_mlp", "intermediate_size", default=4 * hidden), **mixture,
        delta=delta, tower=_vision_tower(sections, hidden), config=config,
        layer_embedding_width=size("hidden_size_per_layer_input", default=0),
        fp8_block=first_size([quantisation], ("weight_block_size",)) if isinstance(quantisation, Mapping) else None,
    )  # fmt: skip


def layer_types(sections: list[Mapping[str, Any]]) -> list[str]:
    """The kind of each layer, as far as the config lists them."""
    listed = first_value(sections, "layer_types", "layers_block_type")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _gated_delta(sections: list[Mapping[str, Any]], layers: int) -> GatedDelta | None:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = [first_size(sections, (f"linear_{name}",)) for name in names]
    unlisted = layers - layers // (first_size(sections, ("full_attention_interval",)) or 4)
    count = types[:layers].count("linear_attention") if (types := layer_types(sections)) else unlisted
    return GatedDelta(count, *sizes) if count and all(sizes) else None


def global_head_width(sections: list[Mapping[str, Any]]) -> int:
    """The width of a head in Gemma 4's global layers, or 0 for a model whose heads are all alike."""
    return _global_size(sections, "head_dim", "global_head_dim")


def _global_size(sections: list[Mapping[str, Any]], layer_field: str, model_field: str) -> int:
    """A size of Gemma 4's global layers, or 0 if the config has none.

    transformers 5.16 saves it as `layer_field` under `per_layer_config`. Older configs have it as `model_field`.
    """
    by_layer = first_value(sections, "per_layer_config")
    layers = [each for each in by_layer.values() if isinstance(each, Mapping)] if isinstance(by_layer, Mapping) else []
    return first_size(layers, (layer_field,)) or first_size(sections, (model_field,)) or 0


def _mean_with_global_layers(
    sections: list[Mapping[str, Any]], sliding: int, of_head: int, heads: int, kv_heads: int, layers: int
) -> int:
    """A layer's attention parameters in Gemma 4, whose global layers have wider heads and may use keys as values."""
    projections = 2 * kv_heads
    if first_value(sections, "attention_k_eq_v"):
        projections = _global_size(sections, "num_key_value_heads", "num_global_key_value_heads") or kv_heads
    count = layer_types(sections).count("full_attention") or layers // 6
    return (count * of_head * (2 * heads + projections) + (layers - count) * sliding) // layers


def _vision_tower(sections: list[Mapping[str, Any]], text_hidden: int) -> VisionTower | None:
    tower = next((each["vision_config"] for each in sections if isinstance(each.get("vision_config"), Mapping)), None)
    if tower is None:
        return None
    names = ("depth", "num_hidden_layers"), ("embed_dim", "hidden_size"), ("intermediate_size",)
    layers, hidden, inner = (first_size([tower], each) for each in names)
    if not (layers and hidden and inner):
        return VisionTower()
    patches = (first_size([tower], ("spatial_merge_size", "pooling_kernel_size")) or 4) ** 2
    is_gated = tower.get("hidden_act") == "silu" or "hidden_activation" in tower
    parameters = layers * hidden * (4 * hidden + (2 + is_gated) * inner)
    if "spatial_merge_size" in tower:  # Qwen's towers end in mergers, each of two linear layers.
        mergers = 1 + len(tower.get("deepstack_visual_indexes") or ())
        parameters += mergers * patches * hidden * (patches * hidden + text_hidden)
    return VisionTower(parameters, layers, hidden, inner, patches)


def expert_count(config: Mapping[str, Any]) -> int:
    """The experts of a layer, or 0 for a dense model and for one whose sizes cannot be read."""
    try:
        return model_size(config).experts
    except LookupError:
        return 0


def text_sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The text model's section of a config, then the sections that enclose it. Never a vision tower's."""

    def chains(section: Mapping[str, Any], outer: list) -> Iterator[list[Mapping[str, Any]]]:
        for name in TEXT_SECTIONS:
            if isinstance(section.get(name), Mapping):
                yield from chains(section[name], [section, *outer])
        yield [section, *outer]

    found = list(chains(config, []))
    return next((chain for chain in found if first_size(chain[:1], FIELDS["experts"])), found[0])


def first_size(sections: list[Mapping[str, Any]], fields: tuple[str, ...]) -> Any:
    """The first positive whole number under any of `fields`, or None."""
    for value in (section.get(name) for section in sections for name in fields):
        size = value[0] if isinstance(value, list) and value else value  # Some families give one for each layer.
        if isinstance(size, str) and size.strip().isdecimal():
            size = int(size)
        if isinstance(size, int | float) and size >= 1 and size % 1 == 0:
            return int(size)
    return None


def first_value(sections: list[Mapping[str, Any]], *fields: str) -> Any:
    return next((section[name] for section in sections for name in fields if section.get(name)), None)
