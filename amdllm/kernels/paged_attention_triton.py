"""The kernels of `paged_attention.py`, in Triton. Scores are in base 2, for the GPU's own exponential."""

import math

import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.paged_attention import AttentionTile, Schedule, Spans
from amdllm.kernels.paged_schedule_triton import RECORD

MIN_ROWS = 16  # Of a matrix instruction.
MAX_SHARED_KEYS = 64  # A shared span has more rows, whose scores need the registers.
# A tile with more outputs and scores than this does not fit in the registers of two warps, and so gets four.
SMALL_TILE_VALUES, LARGE_TILE_WARPS = 6144, 4
MERGED_SLOTS, MERGED_HEADS, MERGE_WARPS = 8, 4, 2  # The merge loads this many slots and heads at once.
UNSEEN = tl.constexpr(-1e30)  # With -inf, a row that sees no key of a span would become NaN.


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, partials: Tensor, log_sums: Tensor, schedule: Schedule,
    spans: Spans, scale: float,
) -> None:  # fmt: skip
    """Write each span's output, and the logarithm of its softmax's denominator, to its slot."""
    if keys.stride(4) != 1 or not queries[0].is_contiguous():
        raise ValueError("The last dimension of the keys and the heads of a query must be contiguous.")
    batch, tile, (_, page_size, kv_heads, head_size) = schedule.batch, schedule.tile, values.shape
    grouped, bundle_size = queries.shape[1] // kv_heads, spans.bundle_size
    pairs = bundle_size * schedule.queries * grouped
    rows = max(min(triton.next_power_of_2(pairs), tile.max_rows), MIN_ROWS)
    at_once = min(tile.keys, MAX_SHARED_KEYS) if bundle_size > 1 else tile.keys
    is_large = rows * (head_size + at_once) > SMALL_TILE_VALUES
    warps = max(tile.num_warps, LARGE_TILE_WARPS) if is_large else tile.num_warps
    attend_kernel[(kv_heads * triton.cdiv(pairs, rows), len(spans.records))](
        queries, keys, values, partials, log_sums, batch.query_starts, batch.lengths, batch.table, spans.records,
        spans.members, schedule.slot_bounds, scale * math.log2(math.e), batch.table.stride(0),
        QUERY_STRIDE=queries.stride(0), KEY_STRIDES=keys.stride()[:4], KEY_RUN=keys.shape[4],
        VALUE_STRIDES=values.stride(), PAGE=page_size, KV_HEADS=kv_heads, GROUPED=grouped, HEAD_SIZE=head_size,
        QUERIES=schedule.queries, BUNDLE=bundle_size, WINDOW=schedule.window or 0, KEYS=at_once, ROWS=rows,
        num_warps=warps, num_stages=tile.num_stages, **_amd_options(tile, rows),
    )  # fmt: skip


def _amd_options(tile: AttentionTile, rows: int) -> dict[str, int]:
    """A launch may have fewer rows than the tile allows, and its matrix instruction must not exceed them."""
    side = tile.matrix_instr_nonkdim and min(tile.matrix_instr_nonkdim, rows)
    options = {"waves_per_eu": tile.waves_per_eu, "matrix_instr_nonkdim": side, "kpack": tile.kpack}
    return {name: value for name, value in options.items() if value is not None}


def merge(partials: Tensor, log_sums: Tensor, schedule: Schedule, outputs: Tensor) -> None:
    _, queries, heads, head_size = partials.shape
    if not outputs.is_contiguous():
        raise ValueError("The outputs must be contiguous.")
    at_once = math.gcd(heads, MERGED_HEADS)
    merge_kernel[(heads // at_once, queries, len(schedule.batch.lengths))](
        partials, log_sums, schedule.batch.query_starts, schedule.slot_bounds, outputs,
        HEADS=heads, HEAD_SIZE=head_size, QUERIES=queries, SLOTS=MERGED_SLOTS, AT_ONCE=at_once, num_warps=MERGE_WARPS,
    )  # fmt: skip


@triton.jit
def attend_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, table: tl.tensor, records: tl.tensor, members: tl.tensor,
    slot_bounds: tl.tensor, scale: tl.tensor, table_stride: tl.tensor, QUERY_STRIDE: tl.constexpr,
    KEY_STRIDES: tl.constexpr, KEY_RUN: tl.constexpr, VALUE_STRIDES: tl.constexpr, PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUPED: tl.constexpr, HEAD_SIZE: tl.constexpr, QUERIES: tl.constexpr, BUNDLE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, record = tl.program_id(0) % KV_HEADS, records + tl.program_id(1) * RECORD
    bundle, start, end = tl.load(record), tl.multiple_of(tl.load(record + 1), 16), tl.load(record + 2)
    if start >= end:
        return
    pairs, columns = tl.program_id(0) // KV_HEADS * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)
    member, number, head = pairs // (QUERIES * GROUPED), pairs // GROUPED % QUERIES, kv_head * GROUPED + pairs % GROUPED
    if BUNDLE > 1:
        request = tl.load(members + bundle * BUNDLE + member, member < BUNDLE, -1)
    else:
        request = tl.where(member == 0, bundle, -1)
    first_token = tl.load(query_starts + request, request >= 0, 0)
    count = tl.load(query_starts + request + 1, request >= 0, 0) - first_token
    is_query, position = number < count, tl.load(lengths + request, request >= 0, 0) - count + number
    newest = tl.minimum(position, end - 1)
    visible = tl.maximum(newest - position + WINDOW if WINDOW else newest + 1, 0).to(tl.uint32)
    token = tl.where(is_query, first_token + number, 0)
    query = tl.load(queries + (token * QUERY_STRIDE + head * HEAD_SIZE)[:, None] + columns[None, :])

    pages = table + bundle * table_stride
    keys, values = keys + kv_head.to(tl.int64) * KEY_STRIDES[2], values + kv_head.to(tl.int64) * VALUE_STRIDES[2]
    key_columns = columns // KEY_RUN * KEY_STRIDES[3] + columns % KEY_RUN if KEY_RUN < HEAD_SIZE else columns
    top, total = tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        page = tl.load(pages + tl.minimum(at // PAGE, (end - 1) // PAGE)).to(tl.int64)
        # Unused slots may hold NaN. The last key stands in for them, unless that would break up a run of slots.
        slot = at % PAGE if VALUE_STRIDES[1] == 1 else tl.minimum(at, end - 1) % PAGE
        key = tl.load(keys + (page * KEY_STRIDES[0] + slot * KEY_STRIDES[1])[:, None] + key_columns[None, :])
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if WINDOW > 0 or first + KEYS + QUERIES > end:  # Otherwise every query sees all of these keys.
            # One unsigned comparison tests both ends. The masks of two would spill Instinct's scalar registers.
            scores = tl.where((newest[:, None] - at[None, :]).to(tl.uint32) < visible[:, None], scores, UNSEEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        rows = page * VALUE_STRIDES[0] + slot * VALUE_STRIDES[1]
        value = tl.load(values + rows[:, None] + columns[None, :] * VALUE_STRIDES[3])
        if VALUE_STRIDES[1] == 1:
            value = tl.where((at < end)[:, None], value, 0.0).to(query.dtype)
        output = tl.dot(weights.to(query.dtype), value, output * decay[:, None], input_precision="ieee")

    result_slot = tl.load(slot_bounds + request, is_query, 0) + tl.load(record + 3)
    row = (result_slot.to(tl.int64) * QUERIES + number) * (KV_HEADS * GROUPED) + head
    output = (output * (1 / total)[:, None]).to(query.dtype)
    tl.store(partials + row[:, None] * HEAD_SIZE + columns[None, :], output, mask=is_query[:, None])
    tl.store(log_sums + row, top + tl.log2(total), mask=is_query)


@triton.jit
def merge_kernel(
    partials: tl.tensor, log_sums: tl.tensor, query_starts: tl.tensor, slot_bounds: tl.tensor, outputs: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, QUERIES: tl.constexpr, SLOTS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    number, request = tl.program_id(1), tl.program_id(2)
    heads, columns = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, HEAD_SIZE)[None, :]
    token, next_token = tl.load(query_starts + request) + number, tl.load(query_starts + request + 1)
    start, end = tl.load(slot_bounds + request), tl.load(slot_bounds + request + 1)
    if token >= next_token:
        return
    top, total = tl.full((AT_ONCE,), UNSEEN, tl.float32), tl.zeros((AT_ONCE,), tl.float32)
    output = tl.zeros((AT_ONCE, HEAD_SIZE), tl.float32)
    for first in range(start, end, SLOTS):
        loaded = ()  # type: tuple
        for slot in tl.static_range(SLOTS):  # All loads come first, or each would wait for the one before.
            at = tl.full((AT_ONCE,), first + slot, tl.int64)
            rows, is_used = (at * QUERIES + number) * HEADS + heads, at < end
            partial = tl.load(partials + rows[:, None] * HEAD_SIZE + columns, mask=is_used[:, None], other=0.0)
            loaded += ((tl.load(log_sums + rows, mask=is_used, other=-float("inf")), partial),)
        new_top = top
        for slot in tl.static_range(SLOTS):
            new_top = tl.maximum(new_top, loaded[slot][0])
        decay = tl.exp2(top - new_top)
        top, total, output = new_top, total * decay, output * decay[:, None]
        for slot in tl.static_range(SLOTS):
            weight = tl.exp2(loaded[slot][0] - top)
            total, output = total + weight, output + loaded[slot][1].to(tl.float32) * weight[:, None]
    # The largest weight is 1, except for a request that pads, which has no span.
    output = (output / tl.maximum(total, 1.0)[:, None]).to(outputs.dtype.element_ty)
    tl.store(outputs + (token * HEADS + heads)[:, None] * HEAD_SIZE + columns, output)
