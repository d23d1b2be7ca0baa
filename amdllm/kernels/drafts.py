"""Draft tokens with no draft model: what followed the longest earlier occurrence of a response's last tokens.

The search covers the request's own prompt and response, and its siblings'. Of equally long matches, the latest in its
own text wins. A draft that reaches the end of its source starts again, which continues a repetition.
"""

import torch
from torch import Tensor

MAX_MATCH = 8


def draft_tokens(tokens: Tensor, lengths: Tensor, sources: Tensor, count: int) -> Tensor:
    """Returns [requests, count]. A request with no match repeats its last token.

    `tokens` and `lengths` have a row for each of the engine's request slots. `sources` is [requests, group size]: the
    request's own slot, then its siblings', with -1 for none.
    """
    from amdllm.kernels.drafts_triton import draft_from_each_source

    return _from_best_source(*draft_from_each_source(tokens, lengths, sources.contiguous(), count))


def reference_drafts(tokens: Tensor, lengths: Tensor, sources: Tensor, count: int) -> Tensor:
    own, ends = sources[:, :1], lengths[sources] * (sources >= 0)
    texts = tokens[:, : int(ends.max())][sources]
    at = torch.arange(texts.shape[2], device=tokens.device)
    is_match, sizes = at < ends[..., None] - 1, torch.zeros_like(texts)
    for back in range(MAX_MATCH):
        wanted = tokens[own, (lengths[own] - 1 - back).clamp(min=0)].where(lengths[own] > back, -1)
        is_match &= (at >= back) & (texts.roll(back, 2) == wanted[..., None])
        sizes += is_match
    best = (sizes * len(at) + at).amax(dim=2)
    size = best // len(at)
    first = (best % len(at) + 1).where(size > 0, (ends - 1).clamp(min=0))
    steps = torch.arange(count, device=tokens.device) % (ends - first).clamp(min=1)[..., None]
    return _from_best_source(texts.gather(2, first[..., None] + steps).to(sources.dtype), size)


def _from_best_source(drafts: Tensor, match_sizes: Tensor) -> Tensor:
    """`argmax` takes the first of equals, which is the request's own text."""
    return drafts.take_along_dim(match_sizes.argmax(dim=1)[:, None, None], dim=1)[:, 0]
