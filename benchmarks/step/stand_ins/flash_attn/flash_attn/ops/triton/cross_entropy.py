"""Cross entropy at flash-attn's cost: one read of the logits, and a gradient that may overwrite them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


def cross_entropy_loss(logits: Tensor, labels: Tensor, inplace_backward: bool = False) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its z-loss, which verl leaves at zero."""
    losses = _CrossEntropy.apply(logits.contiguous(), labels.contiguous(), inplace_backward)
    return losses, torch.zeros_like(losses)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits: Tensor, labels: Tensor, in_place: bool) -> Tensor:
        rows, vocab_size = logits.shape
        log_totals = logits.new_empty(rows, dtype=torch.float32)
        log_total_kernel[rows,](logits, log_totals, vocab_size, BLOCK, num_warps=WARPS)
        ctx.save_for_backward(logits, labels, log_totals)
        ctx.in_place = in_place
        return log_totals - logits.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, d_losses: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, log_totals = ctx.saved_tensors
        rows, vocab_size = logits.shape
        d_logits = logits if ctx.in_place else torch.empty_like(logits)
        gradient_kernel[rows, triton.cdiv(vocab_size, BLOCK)](
            logits, labels, log_totals, d_losses.contiguous(), d_logits, vocab_size, BLOCK, num_warps=WARPS
        )
        return d_logits, None, None


@triton.jit
def log_total_kernel(logits, log_totals, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = -float("inf")
    mass = 0.0
    for start in range(0, WORDS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WORDS + columns, mask=columns < WORDS, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    tl.store(log_totals + row, peak + tl.log(mass))


@triton.jit
def gradient_kernel(logits, labels, log_totals, d_losses, d_logits, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * WORDS + columns, mask=columns < WORDS, other=0.0).to(tl.float32)
    excess = tl.exp(values - tl.load(log_totals + row)) - tl.where(columns == tl.load(labels + row), 1.0, 0.0)
    tl.store(d_logits + row * WORDS + columns, excess * tl.load(d_losses + row), mask=columns < WORDS)
