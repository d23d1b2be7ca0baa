"""Attention over a paged KV cache, for decoding and for verifying drafts of a few tokens.

The KV is cut into spans of about equal length, so that one long request among short ones still fills the GPU. A program
reads one span of one KV head, for all of a request's queries and grouped heads at once. The pages that several requests
share are read for all of those together. A second kernel merges each token's spans.

Every size and grid follows from the shapes of the inputs, and the host never reads a length, so a graph can capture
both the schedule and the attention.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

MIN_SHARED_TOKENS = 256  # A shorter prefix saves less than its partial results cost to write and merge.


class AttentionTile(NamedTuple):
    keys: int  # The keys that one iteration of a program's loop reads.
    max_rows: int  # The most (query, head) pairs in one program.
    programs: int  # Long contexts are cut into spans for about this many programs.
    min_span: int
    num_warps: int
    num_stages: int


def default_tile(head_size: int, value_bytes: int = 2) -> AttentionTile:
    """Chosen to fit gfx942's LDS and registers, not by timing."""
    side = 64 if head_size * value_bytes <= 256 else 32 if head_size * value_bytes <= 512 else 16
    return AttentionTile(keys=min(side, 32), max_rows=side, programs=1024, min_span=256, num_warps=4, num_stages=2)


class PagedBatch(NamedTuple):
    """A step's requests, laid out as in vLLM. One that only pads a graph has a length of 0."""

    query_starts: Tensor  # Each request's first token, and then the end of the last request's tokens.
    lengths: Tensor  # With the queries, whose keys and values are already in the cache.
    table: Tensor  # vLLM's block table, [requests, pages]. A page is one of its KV blocks.
    tokens: int
    max_queries: int


class Spans(NamedTuple):
    """The work of one launch. A bundle is a run of tokens in `order` that read the same keys in one tile."""

    order: Tensor
    # A row for each span: its request, first key and end, its bundle's start in `order` and size, and its index there.
    records: Tensor
    counts: Tensor  # Of each token's spans.
    bundle_size: int


class Schedule(NamedTuple):
    """Made once in a step, for all layers with the same heads and window."""

    table: Tensor
    positions: Tensor
    launches: list[tuple[Spans, Tensor]]  # Each with the slot of every token's first partial result.
    slot_bounds: Tensor
    slots: int
    window: int | None
    tile: AttentionTile

    @classmethod
    def of(
        cls, batch: PagedBatch, heads: int, cache: torch.Size, tile: AttentionTile, window: int | None = None
    ) -> Self:
        """`cache` is [pages, page size, KV heads, head size]."""
        pages, page_size, kv_heads, _ = cache
        requests, grouped = len(batch.lengths), heads // kv_heads
        tokens = torch.arange(batch.tokens, device=batch.lengths.device)
        request = torch.searchsorted(batch.query_starts[1:].long(), tokens, right=True).clamp(max=requests - 1)
        is_real = tokens < batch.query_starts[-1]
        end, context = batch.lengths[request] * is_real, batch.lengths - batch.query_starts.diff()
        positions = context[request] + tokens - batch.query_starts[request]

        def cut(group: Tensor, first: Tensor, last: Tensor, rows: int) -> Spans:
            size = max(min(rows, tile.max_rows) // grouped, 1)
            bundles = min(requests * math.ceil(batch.max_queries / size), batch.tokens)
            return _cut(group.where(is_real, requests), request, first, last, size, bundles, kv_heads, tile)

        start, launches = torch.zeros_like(tokens), []
        if window:
            start = (context[request] + 1 - window).clamp(min=0)
        else:
            leader, shared = _shared_prefixes(batch.table, context // page_size, pages, page_size)
            launches.append(cut(leader[request], start, shared[request] * is_real, tile.max_rows))
            start = shared[request]
        launches.append(cut(request, start, end, batch.max_queries * grouped))

        counts = torch.stack([spans.counts for spans in launches], dim=1)
        bounds = torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0)).int()
        firsts = [bounds[number :: len(launches)].contiguous() for number in range(len(launches))]
        slots = sum(len(spans.records) * spans.bundle_size for spans in launches)
        return cls(
            batch.table, positions.int(), list(zip(launches, firsts, strict=True)), firsts[0], slots, window, tile
        )


def paged_attention(queries: Tensor, keys: Tensor, values: Tensor, schedule: Schedule, scale: float) -> Tensor:
    """`queries` is [tokens, heads, head size]. `keys` and `values` are [pages, page size, KV heads, head size]."""
    from amdllm.kernels import paged_attention_triton as kernels

    _, heads, head_size = queries.shape
    partials = queries.new_empty(schedule.slots, heads, head_size, dtype=torch.float32)
    log_sums = queries.new_empty(schedule.slots, heads, dtype=torch.float32)
    for spans, first_slots in schedule.launches:
        kernels.attend(queries, keys, values, partials, log_sums, schedule, spans, first_slots, scale)
    return kernels.merge(partials, log_sums, schedule.slot_bounds, queries.dtype)


def reference_paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float, window: int | None = None
) -> Tensor:
    output, page_size = torch.zeros_like(queries), keys.shape[1]
    starts, lengths = batch.query_starts.tolist(), batch.lengths.tolist()
    for pages, first, end, length in zip(batch.table, starts, starts[1:], lengths, strict=False):
        if length:
            at = torch.arange(length, device=queries.device)
            behind = at[first - end :, None] - at
            is_seen = (behind >= 0) & (behind < (window or length))
            key, value = (each[pages[at // page_size], at % page_size].transpose(0, 1) for each in (keys, values))
            output[first:end] = torch.nn.functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1), key, value, is_seen, scale=scale, enable_gqa=True
            ).transpose(0, 1)
    return output


def _shared_prefixes(table: Tensor, full_pages: Tensor, pages: int, page_size: int) -> tuple[Tensor, Tensor]:
    """Each request's leader, and the number of tokens that all of that leader's requests have in the same pages.

    Requests are grouped by their last page that another request also has, and not by their first, which a system prompt
    makes the same for all.
    """
    own, columns = (torch.arange(size, device=table.device) for size in table.shape)
    is_full = columns < full_pages[:, None]
    # Unused entries add 0. They are spread over the pages, or all their atomic additions would queue at page 0.
    spread = table.long().where(is_full, (own[:, None] * len(columns) + columns) % pages)
    users = own.new_zeros(pages).index_add_(0, spread.flatten(), is_full.flatten().long())
    is_shared = (is_full & (users[spread] > 1)).cummin(dim=1).values
    depth = is_shared.sum(dim=1)
    last = spread[own, (depth - 1).clamp(min=0)].where(depth * page_size >= MIN_SHARED_TOKENS, pages + own)
    leader = (last[:, None] == last).byte().argmax(dim=1)
    follows = ((table == table[leader]) | ~is_shared).all(dim=1) & (depth == depth[leader])
    leader = leader.where(follows, own)
    has_company = (leader[:, None] == leader).sum(dim=1) > 1
    return leader, depth * page_size * has_company


def _cut(
    group: Tensor,
    request: Tensor,
    start: Tensor,
    end: Tensor,
    size: int,
    bundles: int,
    kv_heads: int,
    tile: AttentionTile,
) -> Spans:
    """Put each group's tokens into bundles of `size`, and cut each bundle's keys into spans."""
    group, order = group.sort(stable=True)
    places = torch.arange(len(order), device=order.device)
    within = (places - torch.searchsorted(group, group)) % size
    members = (torch.searchsorted(group, group, right=True) - places).clamp(max=size)
    lengths = (end - start).clamp(min=0)[order]
    wanted, is_first = max(tile.programs // kv_heads, 1), within == 0
    even_share = _divided_up((lengths * is_first).sum(), wanted).clamp(min=tile.min_span)
    counts = _divided_up(lengths, even_share)
    span = _divided_up(lengths, counts.clamp(min=1) * tile.keys) * tile.keys
    counts = _divided_up(lengths, span.clamp(min=1))

    ends = (counts * is_first).cumsum(0)
    numbers = torch.arange(wanted + bundles, device=order.device)
    place = torch.searchsorted(ends, numbers, right=True).clamp(max=len(order) - 1)
    token, number = order[place], numbers - (ends - counts)[place]
    first = start[token] + number * span[place]
    last = (first + span[place]).minimum(end[token]) * (numbers < ends[-1])
    records = torch.stack([request[token], first, last, place, members[place], number], dim=1)
    return Spans(order.int(), records.int(), torch.empty_like(counts).scatter_(0, order, counts), size)


def _divided_up(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + divisor - 1) // divisor
