"""Attention over a paged KV cache, for decoding and for verifying drafts of a few tokens.

The KV is cut into spans of about equal length, so that one long request among short ones still fills the GPU. A program
reads one span of one KV head, for all of a request's queries and grouped heads at once. The pages that several requests
share are read for all of those together. A second kernel merges each token's spans.

Every size and grid follows from the shapes of the inputs, and the host never reads a length, so a graph can capture
both the schedule and the attention.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

NVIDIA_TILE_BYTES = 2**14  # The size of one tile of keys.
MIN_SHARED_TOKENS = 256  # A shorter prefix saves less than its partial results cost to write and merge.
SIDES = {"max_rows": "BLOCK_SIZE_M", "keys": "BLOCK_SIZE_K"}  # As the tuner names the rows and the depth of a GEMM.


class AttentionTile(NamedTuple):
    keys: int  # The keys that one iteration of a program's loop reads.
    max_rows: int  # The most (query, head) pairs in one program.
    programs: int  # How many programs the GPU runs at once, which is one wave.
    min_span: int
    num_warps: int  # A launch with many rows may get more.
    num_stages: int
    # Only Triton's back end for AMD takes these.
    waves_per_eu: int | None = None
    matrix_instr_nonkdim: int | None = None
    kpack: int | None = None

    @classmethod
    def of(cls, config: Mapping[str, int]) -> Self:
        return cls(**{name: config[key] for name in cls._fields if (key := SIDES.get(name, name)) in config})

    def as_config(self) -> dict[str, int]:
        return {SIDES.get(name, name): value for name, value in self._asdict().items() if value is not None}


def default_tile(head_size: int, value_bytes: int = 2, is_instinct: bool = bool(torch.version.hip)) -> AttentionTile:
    """Instinct's tile is chosen to fit gfx942's LDS and registers, and NVIDIA's by timing on an H200."""
    key_bytes = head_size * value_bytes
    side = 64 if key_bytes <= 256 else 32 if key_bytes <= 512 else 16
    if is_instinct:
        return AttentionTile(min(side, 32), max_rows=side, programs=1024, min_span=256, num_warps=4, num_stages=2)
    keys = NVIDIA_TILE_BYTES // key_bytes
    return AttentionTile(keys, max_rows=side, programs=528, min_span=128, num_warps=2, num_stages=3)


class PagedBatch(NamedTuple):
    """A step's requests, laid out as in vLLM. One that only pads a graph has a length of 0.

    As under prefix caching, requests that have one page in common have the same tokens in all pages before it.
    """

    query_starts: Tensor  # Each request's first token, and then the end of the last request's tokens.
    lengths: Tensor  # With the queries, whose keys and values are already in the cache.
    table: Tensor  # vLLM's block table, [requests, pages]. A page is one of its KV blocks.
    tokens: int
    max_queries: int
    prompt_tokens: float = math.inf  # A prompt's likely length. It only decides whether to look for shared pages.


class Spans(NamedTuple):
    """The work of one launch. A bundle is the requests whose queries read a span together, named by the first."""

    records: Tensor  # For each span: its bundle, its first key, its end, and its number among the bundle's spans.
    members: Tensor  # A bundle's row has its requests, and then -1. Bundles of one request do not need it.
    bundle_size: int


class Schedule(NamedTuple):
    """Made once in a step, for all layers with the same heads and window."""

    batch: PagedBatch
    queries: int  # A power of two that no request's queries exceed.
    launches: list[Spans]
    slot_bounds: Tensor  # Each request's first slot of partial results, and then the end of the last request's slots.
    slots: int
    window: int | None
    tile: AttentionTile

    @classmethod
    def of(
        cls, batch: PagedBatch, heads: int, cache: torch.Size, tile: AttentionTile, window: int | None = None
    ) -> Self:
        """`cache` is the shape of the values: [pages, page size, KV heads, head size]."""
        from amdllm.kernels import paged_schedule_triton as kernels

        _, page_size, kv_heads, _ = cache
        requests, queries = len(batch.lengths), 1 << (batch.max_queries - 1).bit_length()
        wave = max(tile.programs // kv_heads, 1)
        # Shared prompts take a launch of their own, which costs more than it saves unless they can fill the GPU.
        shares = not window and requests * batch.prompt_tokens >= wave * MIN_SHARED_TOKENS
        bundle_size = max(tile.max_rows // (queries * heads // kv_heads), 1) if shares else 1
        launches, slot_bounds = kernels.cut_into_spans(batch, page_size, bundle_size, wave, tile, window)
        # Shared prefixes have one span a bundle and at most a wave more. Each member needs a slot for each span.
        slots = len(launches[0].records) + (requests + wave * bundle_size if bundle_size > 1 else 0)
        return cls(batch, queries, launches, slot_bounds, slots, window, tile)


def paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, schedule: Schedule, scale: float, outputs: Tensor
) -> Tensor:
    """`queries` and `outputs` are [tokens, heads, head size]. Tokens that no request has are not written.

    `keys` and `values` are [pages, page size, KV heads, head size], with any strides. The keys' last dimension may be
    split in two, as in vLLM's `ROCM_ATTN`.
    """
    from amdllm.kernels import paged_attention_triton as kernels

    _, heads, head_size = queries.shape
    partials = queries.new_empty(schedule.slots, schedule.queries, heads, head_size)
    log_sums = partials.new_empty(partials.shape[:-1], dtype=torch.float32)
    split_keys = keys if keys.dim() == 5 else keys.unsqueeze(3)
    for spans in schedule.launches:
        kernels.attend(queries, split_keys, values, partials, log_sums, schedule, spans, scale)
    kernels.merge(partials, log_sums, schedule, outputs)
    return outputs


def reference_paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float, window: int | None = None
) -> Tensor:
    """In the precision of the queries, to which only the pages that are read are converted."""
    output, page_size = torch.zeros_like(queries), keys.shape[1]
    starts, lengths = batch.query_starts.tolist(), batch.lengths.tolist()
    for pages, first, end, length in zip(batch.table, starts, starts[1:], lengths, strict=False):
        if length:
            at = torch.arange(length, device=queries.device)
            behind = at[first - end :, None] - at
            is_seen = (behind >= 0) & (behind < (window or length))
            gathered = (each[pages[at // page_size], at % page_size] for each in (keys, values))
            key, value = (each.flatten(2).transpose(0, 1).to(queries.dtype) for each in gathered)
            output[first:end] = torch.nn.functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1), key, value, is_seen, scale=scale, enable_gqa=True
            ).transpose(0, 1)
    return output


def example_batch(
    requests: int, queries: int, prompt: int, response: int, siblings: int, cache: torch.Size, max_length: int,
    device: torch.device,
) -> PagedBatch:  # fmt: skip
    """A batch to time. Responses have log-normal lengths, and all is shortened as far as the cache needs."""
    pages, page_size, *_ = cache
    drawn = (torch.randn(requests, generator=torch.Generator().manual_seed(0)) * 0.6).exp() * response
    free = (pages - 1) * page_size - requests * (queries + page_size)
    fit = min(max(free, 0) / float((prompt + drawn).sum()), (max_length - queries) / float(prompt + drawn.max()), 1)
    lengths, shared = (fit * (prompt + drawn)).int() + queries, int(fit * prompt) // page_size
    is_used = torch.arange(math.ceil(max_length / page_size)) * page_size < lengths[:, None]
    table = (is_used.flatten().cumsum(0).view_as(is_used) * is_used % pages).int()
    table[:, :shared] = table[torch.arange(requests) // siblings * siblings, :shared]
    starts = torch.arange(requests + 1).int() * queries
    return PagedBatch(starts.to(device), lengths.to(device), table.to(device), requests * queries, queries, prompt)
