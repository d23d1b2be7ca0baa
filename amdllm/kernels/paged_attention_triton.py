"""The kernels of `paged_attention.py`, in Triton. Scores are in base 2, for the GPU's own exponential."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.paged_attention import Schedule, Spans

MIN_ROWS = 16  # Of a matrix instruction.
MERGED_AT_ONCE, MERGE_WARPS = 16, 2
RECORD = tl.constexpr(6)
UNSEEN = tl.constexpr(-1e30)  # With -inf, a row that sees no key of a span would become NaN.


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, partials: Tensor, log_sums: Tensor, schedule: Schedule,
    spans: Spans, first_slots: Tensor, scale: float,
) -> None:  # fmt: skip
    """Write each span's output, and the logarithm of its softmax's denominator, to its slot."""
    if keys.stride() != values.stride() or keys.stride(3) != 1 or not queries[0].is_contiguous():
        raise ValueError("Keys and values must have the same strides, and each head's values must be adjacent.")
    tile, (_, page_size, kv_heads, head_size) = schedule.tile, keys.shape
    grouped = queries.shape[1] // kv_heads
    attend_kernel[(kv_heads, len(spans.records))](
        queries, keys, values, partials, log_sums, schedule.table, schedule.positions, spans.order, spans.records,
        first_slots, scale * math.log2(math.e), schedule.table.stride(0), QUERY_STRIDE=queries.stride(0),
        PAGE_STRIDE=keys.stride(0), SLOT_STRIDE=keys.stride(1), HEAD_STRIDE=keys.stride(2), PAGE=page_size,
        HEADS=queries.shape[1], GROUPED=grouped, HEAD_SIZE=head_size, WINDOW=schedule.window or 0, KEYS=tile.keys,
        ROWS=max(triton.next_power_of_2(spans.bundle_size * grouped), MIN_ROWS),
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip


def merge(partials: Tensor, log_sums: Tensor, slot_bounds: Tensor, dtype: torch.dtype) -> Tensor:
    outputs = partials.new_empty(len(slot_bounds) - 1, *partials.shape[1:], dtype=dtype)
    tokens, heads, head_size = outputs.shape
    merge_kernel[(tokens, heads)](
        partials, log_sums, slot_bounds, outputs,
        HEADS=heads, HEAD_SIZE=head_size, SLOTS=MERGED_AT_ONCE, num_warps=MERGE_WARPS,
    )  # fmt: skip
    return outputs


@triton.jit
def attend_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, table: tl.tensor,
    positions: tl.tensor, order: tl.tensor, records: tl.tensor, first_slots: tl.tensor, scale: tl.tensor,
    table_stride: tl.tensor, QUERY_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUPED: tl.constexpr, HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, record = tl.program_id(0), records + tl.program_id(1) * RECORD
    start, end = tl.load(record + 1), tl.load(record + 2)
    if start >= end:
        return
    pages, rows, columns = table + tl.load(record) * table_stride, tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)
    is_query, head = rows // GROUPED < tl.load(record + 4), kv_head * GROUPED + rows % GROUPED
    token = tl.load(order + tl.load(record + 3) + rows // GROUPED, mask=is_query, other=0)
    position = tl.load(positions + token)
    newest = tl.minimum(position, end - 1)
    visible = tl.maximum(newest - position + WINDOW if WINDOW else newest + 1, 0).to(tl.uint32)
    query = tl.load(queries + (token * QUERY_STRIDE + head * HEAD_SIZE)[:, None] + columns[None, :])

    top, total = tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        inside = tl.minimum(at, end - 1)  # Unused slots may hold NaN, so the last key stands in for them.
        page = tl.load(pages + inside // PAGE).to(tl.int64)
        where = (page * PAGE_STRIDE + (inside % PAGE * SLOT_STRIDE + kv_head * HEAD_STRIDE))[:, None] + columns[None, :]
        # One unsigned comparison tests both ends. The masks of two would spill Instinct's scalar registers.
        is_seen = (newest[:, None] - at[None, :]).to(tl.uint32) < visible[:, None]
        scores = tl.dot(query, tl.trans(tl.load(keys + where)), input_precision="ieee")
        scores = tl.where(is_seen, scores * scale, UNSEEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        output = tl.dot(
            weights.to(query.dtype), tl.load(values + where), output * decay[:, None], input_precision="ieee"
        )

    slot = (tl.load(first_slots + token) + tl.load(record + 5)).to(tl.int64) * HEADS + head
    tl.store(partials + slot[:, None] * HEAD_SIZE + columns[None, :], output / total[:, None], mask=is_query[:, None])
    tl.store(log_sums + slot, top + tl.log2(total), mask=is_query)


@triton.jit
def merge_kernel(
    partials: tl.tensor, log_sums: tl.tensor, slot_bounds: tl.tensor, outputs: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_SIZE)
    top, total = tl.full((), UNSEEN, tl.float32), tl.zeros((), tl.float32)
    output, end = tl.zeros((HEAD_SIZE,), tl.float32), tl.load(slot_bounds + token + 1)
    for first in range(tl.load(slot_bounds + token), end, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        rows = slots.to(tl.int64) * HEADS + head
        log_sum = tl.load(log_sums + rows, mask=slots < end, other=-float("inf"))
        partial = tl.load(
            partials + rows[:, None] * HEAD_SIZE + columns[None, :], mask=(slots < end)[:, None], other=0.0
        )
        new_top = tl.maximum(top, tl.max(log_sum))
        weights, decay = tl.exp2(log_sum - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights)
        output = output * decay + tl.sum(partial * weights[:, None], 0)
    output /= tl.maximum(total, 1.0)  # The largest weight is 1, except for a padding token, which has no span.
    tl.store(outputs + (token * HEADS + head) * HEAD_SIZE + columns, output.to(outputs.dtype.element_ty))
