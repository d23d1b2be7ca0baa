"""Count the answers of each batch that were lost or could not be scored, and stop a run that has too many."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from torch import Tensor
from verl.utils import tensordict_utils as tu

from amdllm.problems import RunFailure
from amdllm.rewards.guard import FAILURE
from amdllm.training.internals import before_discarding

VALIDATION_SHARE = 0.5  # Nothing is trained on it, and of 30 rows two slow answers are already 7%.


@dataclass
class Tally:
    expected: int
    most_share: float
    where: str
    lost: int = 0
    causes: Counter[str] = field(default_factory=Counter)

    def add(self, results: Sequence[Mapping[str, Any]], answers: int) -> None:
        """Count the results that came of so many answers."""
        self.causes.update(result[FAILURE] for result in results if result.get(FAILURE))
        self.lost += max(answers - len(results), 0)
        if self.causes.total() + self.lost > self.most_share * self.expected:
            raise RunFailure(self._explanation())

    def metrics(self) -> dict[str, float]:
        failed = self.causes.total()
        return {"reward/failed_share": failed / self.expected, "reward/lost_share": self.lost / self.expected}

    def _explanation(self) -> str:
        reasons = [f"{count} x {cause}" for cause, count in self.causes.most_common(3)]
        if self.lost:
            reasons.append(f"{self.lost} x lost in generation or scoring, for causes that the log gives")
        return (
            f"In {self.where}, {self.causes.total() + self.lost} of {self.expected} answers got no score, "
            f"which is more than {self.most_share * 100:g}%: {'; '.join(reasons)}.\n"
            "  fix: mend the cause, or raise scoring.timeout_s or scoring.max_failed_share"
        )


class CountingSampler:
    """In place of the replay buffer's `sample`, so that a bad batch stops the run before any update."""

    _tally: Tally
    _discarded: int  # Groups, in this step.

    def __init__(self, buffer: Any, config: DictConfig) -> None:
        self._sample, self._config = buffer.sample, config
        before_discarding(buffer, self._count_discarded)

    def __call__(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, float]]:
        answers, share = batch_size * self._group_size(partition_id), self._config.scoring.max_failed_share
        self._discarded = 0
        if partition_id == "val":
            self._tally = Tally(answers, max(share, VALIDATION_SHARE), "validation")
        else:
            self._tally = Tally(answers, share, f"step {global_steps}")
        batch, metrics = self._sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        results = _results(partition_id, batch.keys)
        self._tally.add(results, answers)
        return batch, metrics | self._tally.metrics() | mean_parts(results)

    def count_late(self, keys: Sequence[str], results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Of the batch that was sampled last, if it was scored only afterwards."""
        answers = list({key.rpartition("_")[0]: result for key, result in zip(keys, results, strict=True)}.values())
        self._tally.add(answers, len(answers))
        return self._tally.metrics() | mean_parts(answers)

    def _count_discarded(self, partition_id: str, groups: int, keys: list[str]) -> None:
        """verl replaces groups that failed or that all scored alike, and would do so for ever if every answer fails."""
        answers = groups * self._group_size(partition_id)
        self._tally.expected += answers
        self._tally.add(_results(partition_id, keys), answers)
        self._discarded += groups
        self._require_within_limit()

    def _require_within_limit(self) -> None:
        """verl's V1 trainer ignores this limit, and would generate for ever once every prompt is always solved."""
        rule = self._config.algorithm.filter_groups
        if rule.enable and 0 < rule.max_num_gen_batches * self._config.data.train_batch_size < self._discarded:
            raise RunFailure(
                f"In {self._tally.where}, {self._discarded} groups were dropped and no batch was filled: the answers "
                f"to nearly every prompt have the same {rule.metric}, so the prompts are too easy or too hard.\n"
                "  fix: use other prompts, or raise algorithm.filter_groups.max_num_gen_batches (0 is no limit)"
            )

    def _group_size(self, partition_id: str) -> int:
        rollout = self._config.actor_rollout_ref.rollout
        return rollout.val_kwargs.n if partition_id == "val" else rollout.n


def mean_parts(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The mean of each further number that the reward function returns. verl reports these for validation only."""
    parts = defaultdict(list)
    for result in results:
        for name, value in result.items():
            is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)  # DAPO's penalty.
            if is_number and name != "score" and not result.get(FAILURE):
                parts[name].append(float(value))
    return {f"reward/{name}/mean": fmean(values) for name, values in parts.items()}


def _results(partition_id: str, keys: Sequence[str]) -> list[Mapping[str, Any]]:
    """One for each answer. An agent's answer can take several rows, whose keys differ in their last part."""
    answers = list({key.rpartition("_")[0]: key for key in keys}.values())
    if not answers:
        return []
    rows = tq.kv_batch_get(keys=answers, partition_id=partition_id, select_fields=["extra_fields"])
    found = tu.get(rows, "extra_fields", default=None) or [{}] * len(answers)
    return [fields.get("reward_extra_info") or {} for fields in found]
