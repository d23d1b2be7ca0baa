"""Count the answers of each batch that were lost or could not be scored, and stop a run that has too many."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from verl.utils import tensordict_utils as tu

from amdllm.problems import RunFailure
from amdllm.rewards.guard import FAILURE


class CountingSampler:
    """In place of the replay buffer's `sample`, so that a bad batch stops the run before any update."""

    def __init__(self, sample: Any, config: DictConfig) -> None:
        self._sample, self._config = sample, config

    def __call__(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, float]]:
        batch, metrics = self._sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        rollout = self._config.actor_rollout_ref.rollout
        expected = batch_size * (rollout.val_kwargs.n if partition_id == "val" else rollout.n)
        results = _results(batch)
        where = "validation" if partition_id == "val" else f"step {global_steps}"
        counts = count_failures(results, expected, self._config.scoring.max_failed_share, where)
        return batch, metrics | counts | mean_parts(results)


def count_failures(
    results: Sequence[Mapping[str, Any]], expected: int, most_share: float, where: str
) -> dict[str, float]:
    causes = Counter(result[FAILURE] for result in results if result.get(FAILURE))
    failed, lost = causes.total(), max(expected - len(results), 0)
    if failed + lost > most_share * expected:
        reasons = [f"{count} x {cause}" for cause, count in causes.most_common(3)]
        reasons += [f"{lost} x lost before scoring, for causes that the log gives"] * bool(lost)
        raise RunFailure(
            f"In {where}, {failed + lost} of {expected} answers got no score, which is more than "
            f"scoring.max_failed_share={most_share:g}: {'; '.join(reasons)}."
        )
    return {"reward/failed_share": failed / expected, "reward/lost_share": lost / expected}


def mean_parts(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The mean of each further number that the reward function returns. verl reports these for validation only."""
    parts = defaultdict(list)
    for result in results:
        for name, value in result.items():
            if isinstance(value, Real) and name != "score":
                parts[name].append(float(value))
    return {f"reward/{name}/mean": fmean(values) for name, values in parts.items()}


def _results(batch: Any) -> list[Mapping[str, Any]]:
    """One for each answer. An agent's answer can take several rows, whose keys differ in their last part."""
    keys = list({key.rpartition("_")[0]: key for key in batch.keys}.values())
    rows = tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=["extra_fields"]) if keys else {}
    found = tu.get(rows, "extra_fields", default=None) if keys else None
    return [fields.get("reward_extra_info") or {} for fields in found or [{}] * len(keys)]
