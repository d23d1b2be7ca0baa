"""The search of `drafts.py`, in Triton. A program scans one source for one request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.drafts import MAX_MATCH

BLOCK, NUM_WARPS = 1024, 4


def draft_from_each_source(tokens: Tensor, lengths: Tensor, sources: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each source's draft, and the number of tokens that matched before it."""
    drafts, sizes = sources.new_empty(*sources.shape, count), torch.empty_like(sources)
    draft_kernel[sources.shape](
        tokens, lengths, sources, drafts, sizes, tokens.stride(0),
        COUNT=count, PADDED_COUNT=triton.next_power_of_2(count), MAX_MATCH=MAX_MATCH, BLOCK=BLOCK, num_warps=NUM_WARPS,
    )  # fmt: skip
    return drafts, sizes


@triton.jit
def draft_kernel(
    tokens: tl.tensor, lengths: tl.tensor, sources: tl.tensor, drafts: tl.tensor, sizes: tl.tensor, width: tl.tensor,
    COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr, MAX_MATCH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    own, source = tl.load(sources + pair - tl.program_id(1)), tl.load(sources + pair)
    length, end = tl.load(lengths + own), tl.load(lengths + source, mask=source >= 0, other=0)
    last, text = tokens + own.to(tl.int64) * width + length - 1, tokens + source.to(tl.int64) * width
    best = tl.zeros((BLOCK,), tl.int32)  # A match's size and place in one number, so that the largest is the best.
    for start in range(0, end - 1, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_match, size = at < end - 1, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(MAX_MATCH):
            wanted = tl.load(last - back, mask=back < length, other=-1)
            is_match &= tl.load(text + at - back, mask=(at >= back) & (at < end), other=-2) == wanted
            size += is_match.to(tl.int32)
        best = tl.maximum(best, tl.where(size > 0, size * width + at, 0))
    match = tl.max(best)
    first, steps = tl.where(match > 0, match % width + 1, end - 1), tl.arange(0, PADDED_COUNT)
    draft = tl.load(text + first + steps % (end - first), mask=steps < tl.where(end > 0, COUNT, 0), other=0)
    tl.store(drafts + pair * COUNT + steps, draft, mask=steps < COUNT)
    tl.store(sizes + pair, match // width)
