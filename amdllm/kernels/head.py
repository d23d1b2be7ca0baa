"""The LM head fused with log-probability and entropy.

The vocabulary is processed in slices, so the full logits never exist. The vendor's GEMM makes a slice's logits, and
one pass over them updates each token's running softmax (forward) or turns them into their gradient (backward).
Slicing the vocabulary rather than the tokens means that each row of the weight's gradient comes from a single GEMM,
with no accumulation in low precision.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SLICE_ALIGNMENT = 256
LOWEST_LOGIT = -1e30  # Finite, so that zero times it is zero.


@dataclass(frozen=True)
class Passes:
    """The two passes over a slice of logits, and how many logits to give them at a time."""

    accumulate: Callable[[Tensor, Tensor, Tensor, Tensor, float], None]
    differentiate: Callable[[Tensor, Tensor, Tensor, Tensor, float], None]
    slice_elements: int


def fused_head(
    hidden: Tensor, weight: Tensor, labels: Tensor, scale: Tensor, passes: Passes, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Log-probability of each label and entropy of each token under softmax(scale * hidden @ weight.T), in float32.

    `hidden` is [tokens, width] and `weight` [vocabulary, width]; `labels` and `scale` have one entry per token.
    With a `cap`, each logit becomes cap * tanh(logit / cap) before it is scaled.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedHead.apply(hidden.to(weight.dtype), weight, labels, scale.float().contiguous(), passes, cap)


def reference_head(
    hidden: Tensor, weight: Tensor, labels: Tensor, scale: Tensor, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    log_probs = (_capped(hidden @ weight.T, cap) * scale[:, None]).log_softmax(-1)
    return log_probs.gather(-1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)


def pytorch_passes(device: torch.device) -> Passes:
    """The passes in plain PyTorch. They make float32 copies of a slice, so theirs are smaller than Triton's."""
    return Passes(_accumulate, _differentiate, slice_elements=2**23 if device.type == "cpu" else 2**25)


def passes_for(device: torch.device) -> Passes:
    if device.type == "cpu":
        return pytorch_passes(device)
    from amdllm.kernels import head_triton

    return Passes(head_triton.accumulate, head_triton.differentiate, slice_elements=2**28)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, scale: Tensor, passes: Passes, cap: float
    ) -> tuple[Tensor, Tensor]:
        state = scale.new_zeros(4, len(hidden))
        peak, mass, moment, chosen = state
        peak.fill_(LOWEST_LOGIT)
        for rows in _slices(len(hidden), len(weight), passes.slice_elements):
            passes.accumulate(hidden @ weight[rows].T, labels - rows.start, scale, state, cap)
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.passes, ctx.cap = passes, cap
        ctx.save_for_backward(hidden, weight, labels, scale, peak + log_mass, entropy)
        return chosen - peak - log_mass, entropy

    @staticmethod
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, scale, log_total, entropy = ctx.saved_tensors
        state = torch.stack([log_total, entropy, d_log_prob, d_entropy])
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _slices(len(hidden), len(weight), ctx.passes.slice_elements):
            logits = hidden @ weight[rows].T
            ctx.passes.differentiate(logits, labels - rows.start, scale, state, ctx.cap)
            d_hidden += logits @ weight[rows]
            if d_weight is not None:
                torch.mm(logits.T, hidden, out=d_weight[rows])
            del logits  # Or the next slice is made while this one is still held.
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None


def _slices(tokens: int, vocabulary: int, elements: int) -> Iterator[slice]:
    width = max(elements // max(tokens, 1) // SLICE_ALIGNMENT, 1) * SLICE_ALIGNMENT
    return (slice(start, start + width) for start in range(0, vocabulary, width))


def _accumulate(logits: Tensor, labels: Tensor, scale: Tensor, state: Tensor, cap: float) -> None:
    """Fold a slice into `state`: the highest logit, the sums of e**x and x * e**x below it, and the label's logit."""
    peak, mass, moment, chosen = state
    scaled = _capped(logits.float(), cap) * scale[:, None]
    chosen += (scaled * _is_label(logits, labels)).sum(-1)
    new_peak = torch.maximum(peak, scaled.amax(-1))
    shift, below = peak - new_peak, scaled - new_peak[:, None]
    weights = below.exp()
    moment.copy_(shift.exp() * (moment + mass * shift) + (weights * below).sum(-1))
    mass.copy_(shift.exp() * mass + weights.sum(-1))
    peak.copy_(new_peak)


def _differentiate(logits: Tensor, labels: Tensor, scale: Tensor, state: Tensor, cap: float) -> None:
    """Overwrite a slice of logits with their gradient."""
    log_total, entropy, d_log_prob, d_entropy = state[:, :, None]
    log_probs = _capped(logits.float(), cap) * scale[:, None] - log_total
    gradient = d_log_prob * _is_label(logits, labels) - log_probs.exp() * (
        d_log_prob + d_entropy * (log_probs + entropy)
    )
    if cap:
        gradient *= 1 - (logits.float() / cap).tanh().square()
    logits.copy_(gradient * scale[:, None])


def _capped(logits: Tensor, cap: float) -> Tensor:
    return cap * (logits / cap).tanh() if cap else logits


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
