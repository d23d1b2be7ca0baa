"""Which samples go through the model together: answers beside their prompt, and none that has no gradient."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from amdllm.training.shortcuts.prompts import Sample


@dataclass(frozen=True)
class Budget:
    """A micro-batch holds `most` samples, or with `in_tokens` that many tokens."""

    most: int
    in_tokens: bool
    repeat_share: float = 1.0  # What a token of a stem costs when the sample before it had the same.

    def cost(self, sample: Sample, before: Sample | None) -> float:
        share = self.repeat_share if before and before.stem == sample.stem else 1
        return share * sample.stem_tokens + sample.answer_tokens + 1 if self.in_tokens else 1


def split(
    samples: Sequence[Sample], idle: Collection[int], budget: Budget, most_of_any_rank: Callable[[int], int]
) -> list[list[int]]:
    """The rows of each micro-batch, about equal in cost.

    FSDP needs every rank to run as many as the busiest, and the optimizer needs a gradient even if it is zero. The
    shortest idle rows make up the number.
    """
    groups: dict[bytes, list[Sample]] = {}
    for sample in samples:
        if sample.row not in idle:
            groups.setdefault(sample.stem, []).append(sample)
    busy = [sample for group in groups.values() for sample in group]
    count = most_of_any_rank(max(len(_fill(busy, budget, budget.most)), 1))
    least = bisect_left(range(budget.most), True, key=lambda most: len(_fill(busy, budget, most)) <= count)
    runs = _fill(busy, budget, least)
    while len(runs) < min(count, len(busy)):
        longest = max(runs, key=len)
        runs.append(longest[len(longest) // 2 :])
        del longest[len(longest) // 2 :]
    spare = sorted((samples[row] for row in idle), key=lambda sample: sample.stem_tokens + sample.answer_tokens)
    runs += [[sample] for sample in spare[: count - len(runs)]]
    return [[sample.row for sample in run] for run in runs]


def _fill(samples: Sequence[Sample], budget: Budget, most: int) -> list[list[Sample]]:
    runs: list[list[Sample]] = []
    room = 0.0
    for sample in samples:
        if runs and (cost := budget.cost(sample, runs[-1][-1])) <= room:
            runs[-1].append(sample)
            room -= cost
        else:
            runs.append([sample])
            room = most - budget.cost(sample, None)
    return runs
