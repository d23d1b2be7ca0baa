"""Run the decode steps of vLLM's attention layers on amdllm's paged attention, wherever it is the faster.

vLLM's back end keeps the KV cache, prefills, and the steps that it does faster. At the start both are compared and
timed on that cache, for each number of queries and a few batch sizes. A tile from `tuning_run` then competes
with the winner.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.ops.paged_attn import PagedAttention

from amdllm.kernels.checks import require_close
from amdllm.kernels.choice import Chooser
from amdllm.kernels.contenders import Call, Contender, as_graph
from amdllm.kernels.experts import architecture_of
from amdllm.kernels.experts_tiles import nearest_tiles
from amdllm.kernels.paged_attention import (
    AttentionTile,
    PagedBatch,
    Schedule,
    default_tile,
    example_batch,
    paged_attention,
)
from amdllm.kernels.paged_cases import BACKENDS, HEAD_SIZES, ROCM_ATTN, timed_requests
from amdllm.patches.vllm_decoding import ATTEND, ATTENTION_GROUPS
from amdllm.rl.fast.decoding.settings import DRAFT_LENGTHS, Decoding
from amdllm.tuned_files.attention import AttentionTiles
from amdllm.tuned_files.tiles import TileTable

DEFAULT, TUNED = "amdllm", "amdllm with a tuned tile"
CHECKED_TOKENS = 300  # Of a prompt, and of a response.
# Options of a layer that the kernel lacks.
UNSUPPORTED = ("alibi_slopes", "sinks", "logits_soft_cap", "kv_sharing_target_layer_name")
Cache = tuple[Tensor, Tensor]


class Choice(NamedTuple):
    name: str
    tile: AttentionTile | None  # None for vLLM's back end.


def _side_by_side(impl: Any, cache: Tensor) -> Cache:
    keys, values = cache.transpose(1, 2).split(impl.head_size, dim=-1)
    return keys, values


def _as_on_rocm(impl: Any, cache: Tensor) -> Cache:
    keys, values = PagedAttention.split_kv_cache(cache.transpose(0, 1), impl.num_kv_heads, impl.head_size)
    return keys.permute(0, 3, 1, 2, 4), values.permute(0, 3, 1, 2)


def reads_lengths_on_the_gpu(runner: Any) -> bool:
    """Another back end may take the host's lengths, which count reserved tokens too, for the true ones."""
    return all(_has_supported_backend(group) for groups in ATTENTION_GROUPS.get(runner) for group in groups)


def install_attention(runner: Any, chooser: Chooser, decoding: Decoding) -> list["AlikeLayers"]:
    """Call this once the KV cache exists, and before graphs are captured."""
    installed = list(_supported_layers(runner, decoding))
    tuned = AttentionTiles.delivered(architecture_of(runner.device))
    for layers in installed:
        layers.choose(chooser, tuned, runner.max_num_reqs, runner.max_model_len)
        for layer in layers.layers:
            ATTEND.set(partial(layers.forward, ATTEND.get(layer.impl)), layer.impl)
    choices = (choice for layers in installed for timed in layers.choices.values() for choice in timed.values())
    AttentionTiles.report_use(any(choice.name == TUNED for choice in choices))
    return installed


def _supported_layers(runner: Any, decoding: Decoding) -> Iterator["AlikeLayers"]:
    if runner.model_config.is_mm_prefix_lm or runner.model_config.rswa_window:  # Their masks are not plainly causal.
        return
    for group in (group for groups in ATTENTION_GROUPS.get(runner) for group in groups):
        alike = defaultdict(list)
        for layer in map(runner.compilation_config.static_forward_context.get, group.layer_names):
            if _has_supported_backend(group) and _is_plain(layer, runner.dtype):
                alike[layer.impl.num_heads, tuple(layer.impl.sliding_window)].append(layer)
        yield from (AlikeLayers(layers, group, decoding) for layers in alike.values())


def _has_supported_backend(group: Any) -> bool:
    return group.backend.__name__ in BACKENDS.values()


def _is_plain(layer: Any, dtype: torch.dtype) -> bool:
    if type(layer) is not Attention or layer.attn_type != "decoder" or layer.kv_cache.dtype != dtype:
        return False
    options = (getattr(layer.impl, name, None) for name in UNSUPPORTED)
    has_more = (
        any(isinstance(each, Tensor) or each for each in options) or getattr(layer.impl, "chunk_lookback", -1) >= 0
    )
    return layer.head_size == layer.head_size_v and layer.head_size in HEAD_SIZES and not has_more


class AlikeLayers:
    """Layers with one back end, one block table, and the same heads and window. They share each step's schedule."""

    def __init__(self, layers: list[Any], group: Any, decoding: Decoding) -> None:
        self.layers, self._backend, self._decoding = layers, group.backend.get_name(), decoding
        self._builder = group.get_metadata_builder(0)
        self._view = _as_on_rocm if group.backend.__name__ == BACKENDS[ROCM_ATTN] else _side_by_side
        first = layers[0].impl
        self._window = first.sliding_window[0] + 1 or None
        self._default_tile = default_tile(first.head_size, layers[0].kv_cache.itemsize)
        self._scheduled: tuple[Any, Schedule] | None = None
        self.choices: dict[int, dict[int, Choice]] = {}  # By the queries of a request, and then by requests.

    def forward(
        self, fall_back: Callable[..., Tensor], layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor,
        metadata: Any, output: Tensor, output_scale: Tensor | None = None, **more: Any,
    ) -> Tensor:  # fmt: skip
        if metadata is not None and output_scale is None and (tile := self._chosen_tile(metadata)):
            return self._attend(tile, self._decoding.prompt_tokens, layer, query, key, value, cache, metadata, output)
        return fall_back(layer, query, key, value, cache, metadata, output, output_scale, **more)

    def choose(self, chooser: Chooser, tuned: TileTable, max_requests: int, max_length: int) -> None:
        for queries in (length + 1 for length in (DRAFT_LENGTHS if self._decoding.speculates else [0])):
            passes = lru_cache(partial(self._passes, chooser, queries, max_length))
            configs = {tokens: each[str(queries)] for tokens, each in tuned.items() if str(queries) in each}
            for requests in timed_requests(queries, max_requests, self._decoding.max_tokens):
                config = nearest_tiles(configs, requests * queries)
                batch = self._example(requests, queries, self._decoding, max_length)
                choice = self._fastest(chooser, batch, AttentionTile.of(config) if config else None, passes)
                self.choices.setdefault(queries, {})[requests] = choice

    def _fastest(
        self, chooser: Chooser, batch: PagedBatch, tuned: AttentionTile | None, passes: Callable[[AttentionTile], bool]
    ) -> Choice:
        """A tuned tile must beat whatever would run without it."""

        def contender(choice: Choice) -> Contender:
            return Contender(choice.name, partial(self._step, batch, chooser.sizes.random, choice.tile))

        operation = f"Attention for {len(batch.lengths)} requests of {batch.max_queries} tokens"
        details = batch.lengths.tolist(), self._decoding, self._window, len(self.layers), self._default_tile
        ours, best = Choice(DEFAULT, self._default_tile), Choice(self._backend, None)
        untuned = contender(ours), contender(best)
        if passes(self._default_tile) and chooser.choose(operation, untuned, *details) == DEFAULT:
            best = ours
        if tuned == self._default_tile:  # The tuner found no better one.
            return Choice(TUNED, tuned) if best is ours else best
        if tuned and passes(tuned):
            rivals = contender(challenger := Choice(TUNED, tuned)), contender(best)
            return challenger if chooser.is_faster(f"{operation}, tuned", *rivals, *details, tuned) else best
        return best

    def _passes(self, chooser: Chooser, queries: int, max_length: int, tile: AttentionTile) -> bool:
        """The compiled kernel depends on the tile and the queries, and not on the batch size."""
        name = f"Attention for requests of {queries} tokens ({DEFAULT if tile == self._default_tile else TUNED})"
        return chooser.passes_everywhere(name, partial(self._check, chooser.sizes.random, queries, max_length, tile))

    def _chosen_tile(self, metadata: Any) -> AttentionTile | None:
        if metadata.num_actual_tokens > self._decoding.max_tokens:
            return None
        timed = self.choices.get(1 << (metadata.max_query_len - 1).bit_length(), {})
        choice = nearest_tiles(timed, len(metadata.seq_lens))
        return choice.tile if choice else None

    def _attend(
        self, tile: AttentionTile, prompt_tokens: float, layer: Any, query: Tensor, _key: Tensor, _value: Tensor,
        cache: Tensor, metadata: Any, output: Tensor,
    ) -> Tensor:  # fmt: skip
        keys, values = self._view(layer.impl, cache)
        if not self._scheduled or self._scheduled[0] is not metadata:
            batch = PagedBatch(
                metadata.query_start_loc, metadata.seq_lens, metadata.block_table, metadata.num_actual_tokens,
                metadata.max_query_len, prompt_tokens,
            )  # fmt: skip
            self._scheduled = metadata, Schedule.of(batch, query.shape[1], values.shape, tile, self._window)
        return paged_attention(query, keys, values, self._scheduled[1], layer.impl.scale, output)

    def _example(self, requests: int, queries: int, load: Decoding, max_length: int) -> PagedBatch:
        _, values = self._view(self.layers[0].impl, self.layers[0].kv_cache)
        sizes = requests, queries, load.prompt_tokens, load.response_tokens, load.siblings
        return example_batch(*sizes, values.shape, max_length, values.device)

    def _step(self, batch: PagedBatch, random: Callable[..., Tensor], tile: AttentionTile | None) -> Call:
        """All the layers' attention in one graph, with our schedule. Without a tile, it is vLLM's."""
        inputs = self._inputs(batch, random)

        def attend() -> None:
            self._scheduled = None
            for layer in self.layers:
                call = partial(self._attend, tile, batch.prompt_tokens) if tile else ATTEND.get(layer.impl)
                call(layer, *inputs[:3], layer.kv_cache, *inputs[3:])

        return as_graph(attend, batch.table.device)

    def _check(self, random: Callable[..., Tensor], queries: int, max_length: int, tile: AttentionTile) -> None:
        layer, load = self.layers[0], Decoding([], 0, CHECKED_TOKENS, CHECKED_TOKENS, siblings=2)
        batch = self._example(3, queries, load, max_length)
        used = [each[: int(batch.table.max()) + 1] for each in self._view(layer.impl, layer.kv_cache)]
        try:
            for each in used:
                each.copy_(random(2, *each.shape)[int(each is used[0])])
            query, key, value, metadata, output = self._inputs(batch, random)
            expected = ATTEND.get(layer.impl)(layer, query, key, value, layer.kv_cache, metadata, output).clone()
            for prompt_tokens in (0, math.inf):  # Without the launch for shared prompts, and with it.
                self._scheduled, inputs = None, (query, key, value, layer.kv_cache, metadata, output.zero_())
                found = self._attend(tile, prompt_tokens, layer, *inputs)
                require_close(found.half() if found.dtype == torch.float32 else found, expected)  # vLLM may use TF32.
        finally:
            for each in used:
                each.zero_()

    def _inputs(self, batch: PagedBatch, random: Callable[..., Tensor]) -> tuple[Tensor, Tensor, Tensor, Any, Tensor]:
        """The query, the new tokens' keys and values, the back end's metadata, and the output."""
        impl, requests = self.layers[0].impl, len(batch.lengths)
        keys, values = self._view(impl, self.layers[0].kv_cache)
        positions = batch.lengths[:, None] + torch.arange(-batch.max_queries, 0, device=values.device)
        pages, slots = (
            batch.table.gather(1, positions // values.shape[1]).flatten(),
            positions.flatten() % values.shape[1],
        )
        common = CommonAttentionMetadata(
            query_start_loc=batch.query_starts, query_start_loc_cpu=batch.query_starts.cpu(), seq_lens=batch.lengths,
            seq_lens_cpu_upper_bound=batch.lengths.cpu(), max_seq_len=batch.table.shape[1] * values.shape[1],
            num_reqs=requests, num_actual_tokens=batch.tokens, max_query_len=batch.max_queries,
            block_table_tensor=batch.table, slot_mapping=pages * values.shape[1] + slots,
        )  # fmt: skip
        query = random(batch.tokens, impl.num_heads, impl.head_size)
        key, value = keys[pages, slots].flatten(2), values[pages, slots]
        return query, key, value, self._builder.build(0, common), torch.empty_like(query)
