"""Time the chosen configs against AITER's MoE kernel, which AMD's images run instead of Triton's."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean, geometric_mean
from typing import Any

from amdllm.tuning.journal import Journal
from amdllm.tuning.pool import RunnerPool
from amdllm.tuning.rebenchmark import Choice, Rebenchmark
from amdllm.tuning.trials import AITER_CONFIG, Failure, Rounds

BUILD_TIMEOUT_S = 1800  # AITER builds its kernels at their first call.


@dataclass(frozen=True)
class Comparison:
    by_size: dict[int, Rebenchmark]  # Ours as the challenger, and AITER as the baseline.
    failure: str | None = None

    def verdict(self, calls: Mapping[int, int]) -> dict[str, Any] | None:
        """The speed-up over AITER for a recorded rollout's calls, or else its geometric mean over the batch sizes."""
        if self.failure or not self.by_size:
            return None
        results = self.by_size.values()
        if weighted := [(calls[tokens], result) for tokens, result in self.by_size.items() if tokens in calls]:
            ratio = sum(n * result.baseline_us for n, result in weighted) / sum(n * result.us for n, result in weighted)
        else:
            ratio = geometric_mean(result.baseline_us / result.us for result in results)
        return {"value": ratio, "is_faster": math.log(ratio) > fmean(result.noise for result in results)}


async def compare_with_aiter(pool: RunnerPool, choices: Mapping[int, Choice], journal: Journal) -> Comparison:
    """One size at a time, so that only one worker builds each of AITER's kernels."""
    stack, by_size = pool.info.stack.id, dict[int, Rebenchmark]()
    for tokens, choice in choices.items():
        if choice.us is None:
            continue
        subject: dict[str, Any] = {"tokens": tokens, "config": choice.config, "stack": stack}
        if not (entry := next((entry for entry in journal.entries if subject.items() <= entry.items()), None)):
            outcome = await pool.call(_timing(tokens, choice), BUILD_TIMEOUT_S)
            if isinstance(outcome, Failure):
                return Comparison(by_size, f"at {tokens} tokens, {outcome.detail}")
            journal.append(entry := subject | {"us": choice.us, "rounds": asdict(outcome)})
        by_size[tokens] = Rebenchmark.of(choice.config, Rounds(**entry["rounds"]))
    return Comparison(by_size)


def _timing(tokens: int, choice: Choice) -> Any:
    return lambda runner: runner.rebenchmark(tokens, choice.config, AITER_CONFIG)
