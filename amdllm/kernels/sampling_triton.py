"""The kernels of `sampling.py`, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.sampling import Sampled, SampledBatch

BLOCK, NUM_WARPS = 2048, 4
NEVER = tl.constexpr(-float("inf"))


def block_sums(logits: Tensor) -> Tensor:
    """[rows, blocks, 2]: each block's largest logit, and the logarithm of its sum of exponentials."""
    rows, width = logits.shape
    sums = logits.new_empty(rows, triton.cdiv(width, BLOCK), 2, dtype=torch.float32)
    block_sums_kernel[(sums.shape[1], rows)](logits, sums, logits.stride(0), width, BLOCK=BLOCK, num_warps=NUM_WARPS)
    return sums


def sample(
    logits: Tensor, sums: Tensor, scored_logits: Tensor, scored_sums: Tensor, batch: SampledBatch, sampled: Sampled
) -> None:
    sample_kernel[(len(batch.slots),)](
        logits, sums, scored_logits, scored_sums, *batch[:-1], *sampled, logits.stride(0), scored_logits.stride(0),
        logits.shape[1], MAX_ROWS=batch.max_rows, BLOCKS=triton.next_power_of_2(sums.shape[1]), BLOCK=BLOCK,
        num_warps=NUM_WARPS,
    )  # fmt: skip


@triton.jit
def _top_and_log_sum(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(values)
    shift = tl.where(top == NEVER, 0.0, top)
    return top, shift + tl.log(tl.sum(tl.exp(values - shift)))


@triton.jit
def block_sums_kernel(
    logits: tl.tensor, sums: tl.tensor, stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    top, log_sum = _top_and_log_sum(tl.load(logits + row * stride + ids, ids < width, NEVER).to(tl.float32))
    pair = sums + (row * tl.num_programs(0) + block) * 2
    tl.store(pair, top)
    tl.store(pair + 1, log_sum)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, stream: tl.constexpr, lanes: tl.tensor) -> tl.tensor:
    """Noise that is always finite. Its largest values come from the uniforms nearest 0, where floats are densest."""
    zeros = tl.zeros_like(lanes)
    bits, _, _, _ = tl.philox(seed, lanes, zeros + position.to(tl.int32), zeros + stream, zeros)
    uniform = (bits.to(tl.uint32, bitcast=True).to(tl.float32) + 0.5) * 2.0**-32
    exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(tl.maximum(1 - uniform, 2.0**-25)))
    return -tl.log(exponential)


@triton.jit
def sample_kernel(
    logits: tl.tensor, sums: tl.tensor, scored_logits: tl.tensor, scored_sums: tl.tensor, row_starts: tl.tensor,
    row_tokens: tl.tensor, input_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor, prompt_lengths: tl.tensor,
    temperatures: tl.tensor, seeds: tl.tensor, tokens: tl.tensor, counts: tl.tensor, rejected: tl.tensor,
    row_ids: tl.tensor, row_log_probs: tl.tensor, stride: tl.tensor, scored_stride: tl.tensor, width: tl.tensor,
    MAX_ROWS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, blocks, lanes = tl.program_id(0), tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    slot, first, end = tl.load(slots + request), tl.load(row_starts + request), tl.load(row_starts + request + 1)
    seed, is_random, block_count = tl.load(seeds + slot), tl.load(temperatures + slot) > 0, tl.cdiv(width, BLOCK)
    first_position = tl.load(positions + tl.load(row_tokens + first))
    has_read_prompt = first_position + (end - first) >= tl.load(prompt_lengths + slot)
    row, goes_on = first, has_read_prompt
    while goes_on:
        position, pairs = first_position + (row - first), (row.to(tl.int64) * block_count + blocks) * 2
        scores = tl.load(sums + pairs + is_random.to(tl.int32), blocks < block_count, NEVER)
        block = tl.argmax(scores + tl.where(is_random, _gumbel(seed, position, 0, blocks), 0.0), 0)
        ids = block * BLOCK + lanes
        candidates = tl.load(logits + row.to(tl.int64) * stride + ids, ids < width, NEVER).to(tl.float32)
        lane = tl.argmax(candidates + tl.where(is_random, _gumbel(seed, position, 1, lanes), 0.0), 0)
        token = tl.minimum(block * BLOCK + lane, width - 1)  # With NaN among the logits, any lane may win.

        _, log_sum = _top_and_log_sum(tl.load(scored_sums + pairs + 1, blocks < block_count, NEVER))
        logit = tl.load(scored_logits + row.to(tl.int64) * scored_stride + token).to(tl.float32)
        tl.store(tokens + request * MAX_ROWS + row - first, token)
        tl.store(row_ids + row, token)
        tl.store(row_log_probs + row, logit - log_sum)
        row += 1
        goes_on = token == tl.load(input_ids + tl.load(row_tokens + row, row < end, 0), row < end, -1)
    tl.store(counts + request, row - first)
    tl.store(rejected + request, tl.where(has_read_prompt, end - row, 0))
