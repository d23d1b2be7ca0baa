"""Pack a micro-batch so that it holds each prompt once, however many responses the prompt has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from amdllm.kernels.attention import Packing
from amdllm.rl.fast.replay import ROUTES, route_hashes

MEDIA = "multi_modal_inputs"


@dataclass(frozen=True)
class Sample:
    """One sequence. Its prefix is the prompt without the last token, which predicts the first of the response."""

    row: int
    start: int  # Among all the tokens of its batch.
    prefix: bytes
    prefix_tokens: int
    response_tokens: int
    unshared_tokens: int = 0  # Of the prompt, after a prefix that had to be cut short.

    @property
    def own_tokens(self) -> int:
        """The tokens after the prefix that the model must see."""
        return self.unshared_tokens + self.response_tokens


@dataclass(frozen=True)
class SharedPrompts:
    """A packed micro-batch: each distinct prefix, then the rest of each row but its last token."""

    tokens: Tensor  # Where each is among the tokens of the batch.
    predicting: slice | Tensor  # The positions that predict a response token.
    packing: Packing
    rows_with_media: list[int]  # In the order in which their images and videos are packed.


def samples_of(batch: TensorDict, media_tokens: Collection[int] = ()) -> list[Sample]:
    """`media_tokens` are the ids that stand for a piece of an image or a video."""
    tokens, offsets = batch["input_ids"].values().cpu().numpy(), batch["input_ids"].offsets().tolist()
    samples = []
    for row, response_tokens in enumerate(batch["responses"].offsets().diff().tolist()):
        prefix = tokens[offsets[row] : offsets[row + 1] - response_tokens - 1]
        samples.append(Sample(row, offsets[row], prefix.tobytes(), len(prefix), response_tokens))
    has_media = MEDIA in batch and (is_media := np.isin(tokens, list(media_tokens))).any()
    samples = _with_equal_media(samples, batch.get(MEDIA).tolist()) if has_media else samples
    samples = _with_equal_routes(samples, batch[ROUTES].values()) if ROUTES in batch else samples
    return [_with_whole_media(sample, is_media) for sample in samples] if has_media else samples


def _with_equal_media(samples: Sequence[Sample], media: Sequence[Mapping[str, Any] | None]) -> list[Sample]:
    """Tell prompts apart by their images, whose tokens are all alike. Comparing them is quicker than hashing."""
    seen: dict[bytes, list[list[Tensor]]] = {}
    told_apart = []
    for sample, inputs in zip(samples, media, strict=True):
        own = [value for name, value in sorted((inputs or {}).items()) if name.startswith("pixel") or "grid" in name]
        others = seen.setdefault(sample.prefix, [])
        equal = (
            number for number, each in enumerate(others) if len(each) == len(own) and all(map(torch.equal, each, own))
        )
        if (number := next(equal, len(others))) == len(others):
            others.append(own)
        told_apart.append(replace(sample, prefix=sample.prefix and sample.prefix + number.to_bytes(4)))
    return told_apart


def _with_whole_media(sample: Sample, is_media: np.ndarray) -> Sample:
    """A row's media are encoded together. So a row shares nothing if it has some after its prefix, as from a tool."""
    rest = sample.start + sample.prefix_tokens
    if not is_media[rest : rest + sample.own_tokens + 1].any():
        return sample
    return replace(sample, prefix=b"", prefix_tokens=0, unshared_tokens=sample.prefix_tokens + sample.unshared_tokens)


def _with_equal_routes(samples: Sequence[Sample], routes: Tensor) -> list[Sample]:
    """Cut the prefixes down to the tokens that the rollout routed alike.

    A rollout's rounding depends on its batch, so siblings agree only on the part of a prompt that they took from one
    prefix cache. Siblings that agree on less than half of it get prefixes of their own.
    """
    in_prompts = torch.cat([routes[sample.start : sample.start + sample.prefix_tokens] for sample in samples])
    hashes = route_hashes(in_prompts).cpu().split([sample.prefix_tokens for sample in samples])
    groups: dict[bytes, list[Sample]] = {}
    for sample in samples:
        first_half = hashes[sample.row][: (sample.prefix_tokens + 1) // 2]
        groups.setdefault(sample.prefix + first_half.numpy().tobytes(), []).append(sample)
    cut = []
    for prefix, group in groups.items():
        siblings = torch.stack([hashes[sample.row] for sample in group])
        length = int((siblings == siblings[0]).all(0).cumprod(0).sum())
        rest = group[0].prefix_tokens - length
        cut += [replace(sample, prefix=prefix, prefix_tokens=length, unshared_tokens=rest) for sample in group]
    return sorted(cut, key=lambda sample: sample.row)


def share_prompts(samples: Sequence[Sample], device: torch.device) -> SharedPrompts | None:
    """Pack the samples with shared prefixes, or return None if no two have the same."""
    nonempty = [sample for sample in samples if sample.response_tokens]
    owners = {sample.prefix: sample for sample in nonempty if sample.prefix}
    if len(owners) == sum(bool(sample.prefix) for sample in nonempty):
        return None
    numbers = {prefix: number for number, prefix in enumerate(owners)}
    prefixes = [torch.arange(owner.prefix_tokens) + owner.start for owner in owners.values()]
    rests = [torch.arange(sample.own_tokens) + sample.start + sample.prefix_tokens for sample in nonempty]
    parents = [None] * len(prefixes) + [numbers.get(sample.prefix) for sample in nonempty]
    packing = Packing.with_prefixes([*map(len, prefixes + rests)], parents, device)
    rows = [sample.row for sample in (*owners.values(), *(sample for sample in nonempty if not sample.prefix))]
    return SharedPrompts(torch.cat(prefixes + rests).to(device), _predicting(prefixes, nonempty, device), packing, rows)


def _predicting(prefixes: Sequence[Tensor], samples: Sequence[Sample], device: torch.device) -> slice | Tensor:
    first = sum(map(len, prefixes))
    if not any(sample.unshared_tokens for sample in samples):
        return slice(first, None)
    predicts = torch.cat([torch.arange(sample.own_tokens) >= sample.unshared_tokens for sample in samples])
    return (first + predicts.nonzero()[:, 0]).to(device)
