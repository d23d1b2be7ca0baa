"""The fused head's two passes over a slice of logits, in Triton. `head.py` holds them in plain PyTorch.

Both are bound by memory bandwidth and use no matrix unit, so one setting serves CUDA and ROCm without tuning.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
NUM_WARPS = 4


def accumulate(logits: Tensor, labels: Tensor, scale: Tensor, state: Tensor, cap: float) -> None:
    tokens, width = logits.shape
    accumulate_kernel[(tokens,)](logits, labels, scale, state, tokens, width, CAP=cap, BLOCK=BLOCK, num_warps=NUM_WARPS)


def differentiate(logits: Tensor, labels: Tensor, scale: Tensor, state: Tensor, cap: float) -> None:
    tokens, width = logits.shape
    grid = (tokens, triton.cdiv(width, BLOCK))
    differentiate_kernel[grid](logits, labels, scale, state, tokens, width, CAP=cap, BLOCK=BLOCK, num_warps=NUM_WARPS)


@triton.jit(do_not_specialize=["tokens"])
def accumulate_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + token.to(tl.int64) * width
    scale = tl.load(scales + token)
    peak = tl.load(state + token)
    mass = tl.load(state + tokens + token)
    moment = tl.load(state + 2 * tokens + token)

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        scaled = _capped(tl.load(row + columns, mask=inside, other=0.0), CAP) * scale
        scaled = tl.where(inside, scaled, -1e30)
        new_peak = tl.maximum(peak, tl.max(scaled))
        shift = peak - new_peak
        below = scaled - new_peak
        weights = tl.exp(below)
        moment = tl.exp(shift) * (moment + mass * shift) + tl.sum(weights * below)
        mass = tl.exp(shift) * mass + tl.sum(weights)
        peak = new_peak

    tl.store(state + token, peak)
    tl.store(state + tokens + token, mass)
    tl.store(state + 2 * tokens + token, moment)
    label = tl.load(labels + token)
    if (label >= 0) & (label < width):
        tl.store(state + 3 * tokens + token, _capped(tl.load(row + label), CAP) * scale)


@triton.jit(do_not_specialize=["tokens"])
def differentiate_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + token.to(tl.int64) * width
    scale = tl.load(scales + token)
    log_total = tl.load(state + token)
    entropy = tl.load(state + tokens + token)
    d_log_prob = tl.load(state + 2 * tokens + token)
    d_entropy = tl.load(state + 3 * tokens + token)

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    capped = _capped(tl.load(row + columns, mask=inside, other=0.0), CAP)
    log_probs = capped * scale - log_total
    gradient = tl.where(columns == tl.load(labels + token), d_log_prob, 0.0)
    gradient -= tl.exp(log_probs) * (d_log_prob + d_entropy * (log_probs + entropy))
    if CAP > 0:
        gradient *= 1 - capped * capped / (CAP * CAP)
    tl.store(row + columns, (gradient * scale).to(logits.dtype.element_ty), mask=inside)


@triton.jit
def _capped(logits: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    logits = logits.to(tl.float32)
    if CAP > 0:
        logits = CAP * (2 * tl.sigmoid(2 * logits / CAP) - 1)  # tanh
    return logits
