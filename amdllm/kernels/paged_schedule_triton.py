"""The schedule of `paged_attention.py`, in Triton. A program works for one request, and looks at all the others."""

import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.paged_attention import MIN_SHARED_TOKENS, AttentionTile, PagedBatch, Spans

MIN_BLOCK, NUM_WARPS = 1024, 4  # One compiled kernel serves every batch of up to this many requests.
RECORD = tl.constexpr(4)
# The budget of spans, before it is rounded up to whole waves: 5 for every two requests' own tokens, and 2 for every two
# bundles' shared prefixes. Responses differ more in length than prompts do, and so need more splitting.
OWN_SPANS, SHARED_SPANS = tl.constexpr(5), tl.constexpr(2)


def cut_into_spans(
    batch: PagedBatch, page_size: int, bundle_size: int, wave: int, tile: AttentionTile, window: int | None
) -> tuple[list[Spans], Tensor]:
    """Return a `Schedule`'s launches and slot bounds. `wave` is the number of spans that the GPU works on at once."""
    requests, new = len(batch.lengths), batch.lengths.new_empty
    sizes = {"BLOCK": max(triton.next_power_of_2(requests), MIN_BLOCK), "num_warps": NUM_WARPS}
    capacities = [wave * triton.cdiv(each.value * requests, 2 * wave) for each in (OWN_SPANS, SHARED_SPANS)]
    own, shared = batch.lengths.new_zeros(sum(capacities), RECORD.value).split(capacities)
    members, prefixes, slot_bounds = new(requests, bundle_size), new(requests), new(requests + 1)
    launches = [Spans(own, members, 1)]
    if bundle_size > 1:
        last_pages, depths = new(requests), new(requests)
        deepest_page_kernel[(requests,)](
            batch.query_starts, batch.lengths, batch.table, last_pages, depths, batch.table.stride(0),
            PAGE=page_size, MIN_DEPTH=triton.cdiv(MIN_SHARED_TOKENS, page_size), **sizes,
        )  # fmt: skip
        bundle_kernel[(requests,)](last_pages, depths, members, prefixes, PAGE=page_size, SIZE=bundle_size, **sizes)
        launches.append(Spans(shared, members, bundle_size))
    spans_kernel[(requests,)](
        batch.query_starts, batch.lengths, prefixes, members, own, shared, slot_bounds, wave, tile.min_span,
        SIZE=bundle_size, PAGE=page_size, WINDOW=window or 0, KEYS=tile.keys, **sizes,
    )  # fmt: skip
    return launches, slot_bounds


@triton.jit
def _contexts(query_starts: tl.tensor, lengths: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """The tokens of each request before its queries."""
    is_real = requests < tl.num_programs(0)
    first, end = tl.load(query_starts + requests, is_real, 0), tl.load(query_starts + requests + 1, is_real, 0)
    return tl.maximum(tl.load(lengths + requests, is_real, 0) - (end - first), 0)


@triton.jit
def deepest_page_kernel(
    query_starts: tl.tensor, lengths: tl.tensor, table: tl.tensor, last_pages: tl.tensor, depths: tl.tensor,
    table_stride: tl.tensor, PAGE: tl.constexpr, MIN_DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Bisect for the last page that another request has too. A system prompt makes the first the same for all."""
    own, requests = tl.program_id(0), tl.arange(0, BLOCK)
    full_pages = tl.where(requests == own, 0, _contexts(query_starts, lengths, requests) // PAGE)
    low, high = tl.full((), MIN_DEPTH, tl.int32), _contexts(query_starts, lengths, own) // PAGE
    probe, depth, last_page = low, tl.zeros((), tl.int32), -1 - own
    while low <= high:
        page = tl.load(table + own * table_stride + probe - 1)
        others = tl.load(table + requests * table_stride + probe - 1, full_pages >= probe, -1)
        if tl.sum((others == page).to(tl.int32)) > 0:
            depth, last_page, low = probe, page, probe + 1
        else:
            high = probe - 1
        probe = (low + high) // 2
    tl.store(last_pages + own, last_page)
    tl.store(depths + own, depth)


@triton.jit
def bundle_kernel(
    last_pages: tl.tensor, depths: tl.tensor, members: tl.tensor, prefixes: tl.tensor,
    PAGE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Requests with the same last shared page form a group, which is cut into bundles of `SIZE`."""
    own, requests = tl.program_id(0), tl.arange(0, BLOCK)
    is_real, depth = requests < tl.num_programs(0), tl.load(depths + own)
    is_alike = tl.load(last_pages + requests, is_real, 0) == tl.load(last_pages + own)
    in_group = (is_alike & (tl.load(depths + requests, is_real, -1) == depth)).to(tl.int32)
    count, rank = tl.sum(in_group), tl.sum(tl.where(requests < own, in_group, 0))
    tl.store(prefixes + own, tl.where(count > 1, depth * PAGE, 0))
    size = tl.where(rank % SIZE == 0, tl.minimum(count - rank, SIZE), 0)
    place = tl.cumsum(in_group, 0) - 1 - rank
    tl.store(members + own * SIZE + place, requests, (in_group > 0) & (place >= 0) & (place < size))
    tl.store(members + own * SIZE + requests, -1, (requests >= size) & (requests < SIZE))


@triton.jit
def _longest_span(tiles: tl.tensor, allowed: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Bisect for the smallest limit on a span's length, in tiles of keys, that gives at most `allowed` spans."""
    total, count = tl.sum(tiles), tl.sum((tiles > 0).to(tl.int32))
    low = tl.maximum(tl.cdiv(total, tl.maximum(allowed, 1)), least)
    high = tl.minimum(tl.cdiv(total, tl.maximum(allowed - count, 1)), tl.max(tiles))
    while low < high:
        middle = (low + high) // 2
        if tl.sum(tl.cdiv(tiles, middle)) <= allowed:
            high = middle
        else:
            low = middle + 1
    return low


@triton.jit
def _write_spans(
    records: tl.tensor, starts: tl.tensor, ends: tl.tensor, leads: tl.tensor, first_number: tl.tensor,
    wave: tl.tensor, min_span: tl.tensor, SPANS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Cut each request's keys into spans, and return how many. Only the request that leads a bundle writes records.

    Their number is capped at whole waves, since a few spans more would run while most of the GPU idles.
    """
    own, at = tl.program_id(0), tl.arange(0, BLOCK)
    tiles = tl.cdiv(tl.maximum(ends - starts, 0), KEYS)
    allowed = wave * tl.cdiv(SPANS * tl.sum((tiles * leads > 0).to(tl.int32)), 2 * wave)
    least = tl.maximum(tl.cdiv(min_span, KEYS), tl.cdiv(tl.max(tiles), BLOCK))
    longest = _longest_span(tiles * leads, allowed, least)
    span_tiles = tl.maximum(tl.cdiv(tiles, tl.maximum(tl.cdiv(tiles, longest), 1)), 1)
    spans, counts = span_tiles * KEYS, tl.cdiv(tiles, span_tiles)

    is_own = (at == own).to(tl.int32)
    span, is_written = tl.sum(spans * is_own), at < tl.sum(counts * leads * is_own)
    first = tl.sum(starts * is_own) + at * span
    record = records + (tl.sum(tl.where(at < own, counts * leads, 0)) + at) * RECORD
    tl.store(record, own, is_written)
    tl.store(record + 1, first, is_written)
    tl.store(record + 2, tl.minimum(first + span, tl.sum(ends * is_own)), is_written)
    tl.store(record + 3, first_number + at, is_written)
    return counts


@triton.jit
def spans_kernel(
    query_starts: tl.tensor, lengths: tl.tensor, prefixes: tl.tensor, members: tl.tensor, own_records: tl.tensor,
    shared_records: tl.tensor, slot_bounds: tl.tensor, wave: tl.tensor, min_span: tl.tensor,
    SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own, requests = tl.program_id(0), tl.arange(0, BLOCK)
    is_real, zeros = requests < tl.num_programs(0), tl.zeros((BLOCK,), tl.int32)
    starts, counts = zeros, zeros
    if WINDOW:
        starts = tl.maximum(_contexts(query_starts, lengths, requests) + 1 - WINDOW, 0) // PAGE * PAGE
    if SIZE > 1:
        starts = tl.load(prefixes + requests, is_real, 0)
        leads = (tl.load(members + requests * SIZE, is_real, -1) >= 0).to(tl.int32)
        counts = _write_spans(shared_records, zeros, starts, leads, 0, wave, min_span, SHARED_SPANS, KEYS, BLOCK)
    ends, shared_spans = tl.load(lengths + requests, is_real, 0), tl.sum(tl.where(requests == own, counts, 0))
    counts += _write_spans(own_records, starts, ends, zeros + 1, shared_spans, wave, min_span, OWN_SPANS, KEYS, BLOCK)
    tl.store(slot_bounds + own + 1, tl.sum(tl.where(requests <= own, counts, 0)))
    tl.store(slot_bounds, 0, own == 0)
