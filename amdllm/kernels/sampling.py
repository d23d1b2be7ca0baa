"""Sample a token at each position of a draft, and keep the draft for as long as it equals what was sampled.

Every token is drawn from the policy's own logits, so a draft changes how many tokens a step yields and never their
distribution. A token's noise depends only on its request's seed and its position. So with equal logits, a response is
the same with any drafts or none.

The logits are read once, for the sum of each block of the vocabulary. The Gumbel-max trick then picks a block by its
sum, and a token within that block.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class SampledBatch(NamedTuple):
    """A step's requests, laid out as in vLLM's V2 model runner. A request has a row of logits for each position."""

    row_starts: Tensor  # Each request's first row, and then the end of the last request's rows.
    row_tokens: Tensor  # Each row's index in `input_ids` and `positions`.
    input_ids: Tensor
    positions: Tensor
    slots: Tensor  # Each request's index in the three tensors below.
    prompt_lengths: Tensor  # A request samples nothing until this many tokens have been read.
    temperatures: Tensor  # The logits are already divided by them. At 0, the likeliest token is taken.
    seeds: Tensor
    max_rows: int  # Of one request.


class Sampled(NamedTuple):
    tokens: Tensor  # [requests, max_rows], of which each request has its count.
    counts: Tensor
    rejected: Tensor  # The draft tokens of each request that were not kept.
    row_ids: Tensor  # The tokens again, by row. Rows after a request's last token are not written.
    row_log_probs: Tensor


def sample_and_verify(logits: Tensor, scored_logits: Tensor, batch: SampledBatch) -> Sampled:
    """The log-probabilities are those of `scored_logits`, which may be `logits` itself."""
    from amdllm.kernels import sampling_triton as kernels

    requests, rows, device = len(batch.slots), len(logits), logits.device
    sampled = Sampled(
        torch.empty(requests, batch.max_rows, dtype=torch.int64, device=device),
        torch.empty(requests, dtype=torch.int32, device=device),
        torch.empty(requests, dtype=torch.int32, device=device),
        torch.empty(rows, 1, dtype=torch.int32, device=device),
        torch.empty(rows, 1, dtype=torch.float32, device=device),
    )
    sums = kernels.block_sums(logits)
    scored_sums = sums if scored_logits is logits else kernels.block_sums(scored_logits)
    kernels.sample(logits, sums, scored_logits, scored_sums, batch, sampled)
    return sampled
