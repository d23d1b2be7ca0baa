"""Run a model on a padded batch, on the tuned path where it applies, and read only what an objective needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from amdllm.kernels.attention import Packing
from amdllm.tuned_path.head import Targets
from amdllm.tuned_path.model import TunedModel

IGNORED = -100  # The label that transformers' loss ignores.
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class _Layout:
    inputs: dict[str, Any]
    places: Tensor  # For each of the padded batch's tokens, its position among all that the model sees.


def log_prob_sums(model: nn.Module, tuned: TunedModel, batch: Batch, is_pairs: bool = False) -> Tensor:
    """For each row, the log-probability of its labelled tokens. With `is_pairs`, the batch has two halves."""
    layout, is_labelled = _lay_out(tuned, batch, is_pairs), batch["labels"][:, 1:] != IGNORED
    positions, labels = layout.places[:, :-1][is_labelled], batch["labels"][:, 1:][is_labelled]
    if tuned.has_head:
        targets = Targets(positions, labels, torch.ones_like(labels, dtype=torch.float32))
        log_probs, _ = model(**layout.inputs, score=tuned.score(targets))
    else:
        logits = model(**layout.inputs).logits.flatten(0, 1)[positions]
        log_probs = -cross_entropy(logits.float(), labels, reduction="none")
    return log_probs.new_zeros(is_labelled.shape).masked_scatter(is_labelled, log_probs).sum(1)


def pair_scores(model: nn.Module, tuned: TunedModel, batch: Batch) -> Tensor:
    """A reward model's score for each row, at its last token. The batch has two halves."""
    layout = _lay_out(tuned, batch, is_pairs=True)
    if not tuned.mixer:
        return model(**layout.inputs).logits[:, 0]
    last = layout.places.gather(1, batch["attention_mask"].sum(1, keepdim=True) - 1)[:, 0]
    return model(**layout.inputs, score=lambda hidden, weight: linear(hidden[0, last], weight))[:, 0]


def _lay_out(tuned: TunedModel, batch: Batch, is_pairs: bool) -> _Layout:
    """Pack the rows end to end. What both sides of a pair start with comes first, and only once."""
    tokens, is_real = batch["input_ids"], batch["attention_mask"].bool()
    if not tuned.mixer:
        inputs = {"input_ids": tokens, "attention_mask": batch["attention_mask"], "use_cache": False}
        return _Layout(inputs, torch.arange(tokens.numel(), device=tokens.device).view_as(tokens))
    is_shared = _common_start(tokens, is_real) if is_pairs and "prompts" in tuned.path else torch.zeros_like(is_real)
    prefixes, is_own = is_shared[: len(tokens) // 2], is_real & ~is_shared
    lengths = [length for length in prefixes.sum(1).tolist() if length]
    places = (sum(lengths) + is_own.flatten().cumsum(0) - 1).view_as(tokens)
    if lengths:
        numbers = (prefixes[:, 0].cumsum(0) - 1).masked_fill(~prefixes[:, 0], -1).tolist()
        parents = [None] * len(lengths) + [None if number < 0 else number for number in 2 * numbers]
        tuned.take(Packing.with_prefixes(lengths + is_own.sum(1).tolist(), parents, tokens.device))
        places = torch.where(is_shared, (prefixes.flatten().cumsum(0) - 1).view_as(prefixes).repeat(2, 1), places)
    else:
        tuned.take(Packing.of(nn.functional.pad(is_own.sum(1).cumsum(0), (1, 0))))

    def packed(values: Tensor) -> Tensor:
        return torch.cat([values[: len(prefixes)][prefixes], values[is_own]])[None]

    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return _Layout({"input_ids": packed(tokens), "position_ids": packed(positions), "use_cache": False}, places)


def _common_start(tokens: Tensor, is_real: Tensor) -> Tensor:
    """Mark the tokens with which both sides of each pair start. Each side keeps its last token to itself."""
    first, second = tokens.chunk(2)
    is_followed = nn.functional.pad(is_real[:, 1:], (0, 1)).unflatten(0, (2, -1)).all(0)
    return ((first == second) & is_followed).cumprod(1).bool().repeat(2, 1)
