"""Tune one kernel on one stack: search, then rebenchmark. Each result is journalled before it is used."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from amdllm.core.problems import RunFailure
from amdllm.tuned_files.moe.files import Config
from amdllm.tuning.journal import Journal
from amdllm.tuning.pool import RunnerPool, gather_or_cancel
from amdllm.tuning.rebenchmark import CHALLENGERS, Choice, Rebenchmark, challengers, choose
from amdllm.tuning.search import Search
from amdllm.tuning.trials import ConfigKey, Failure, Rounds, Trial, key_of

SEARCH_SHARE = 0.85  # Of a time budget. Rebenchmarking takes the rest.
MAX_FAILED_TRIALS = 24  # If so many fail and none succeeds, the run stops.


class SearchSession:
    def __init__(
        self, pool: RunnerPool, search: Search, trials: Journal, rebenchmarks: Journal, on_change: Callable[[], None]
    ) -> None:
        self.pool, self.search = pool, search
        self.is_searching = True
        self._trials, self._rebenchmarks, self._on_change = trials, rebenchmarks, on_change
        self._rebenchmarked: dict[int, dict[ConfigKey, Rebenchmark]] = defaultdict(dict)
        self.history: dict[int, list[Trial]] = defaultdict(list, search.history)  # Also sizes of earlier runs.
        for entry in self._entries_of_stack(trials):
            failure = Failure(entry["failure"], entry["detail"]) if entry.get("failure") else None
            trial = Trial(entry["tokens"], entry["config"], entry["us"], failure)
            (search.observe if trial.tokens in search.history else self.history[trial.tokens].append)(trial)
        for entry in self._entries_of_stack(rebenchmarks):
            if entry["us"]:  # A failed one is repeated.
                self._record_rounds(entry["tokens"], entry["config"], Rounds(**entry["rounds"]))
        self.resumed = self.done

    @property
    def done(self) -> int:
        return sum(map(len, self.search.history.values()))

    async def run(self, budget_s: float | None) -> dict[int, Choice]:
        """Returns a choice for every batch size that the file covers, searched or not."""
        start, budget_s = time.monotonic(), budget_s or math.inf
        concurrency = max(self.pool.concurrency, len(self.search.baselines))
        await gather_or_cancel(self._search(until=start + SEARCH_SHARE * budget_s) for _ in range(concurrency))
        self._require_a_timing(after=1)
        self.is_searching = False
        self._on_change()
        for rank in range(CHALLENGERS):
            if rank == 0 or time.monotonic() < start + budget_s:
                await gather_or_cancel(self._rebenchmark(tokens, rank) for tokens in self.search.baselines)
        return {
            tokens: choose(baseline, self.history[tokens], list(self._rebenchmarked[tokens].values()))
            for tokens, baseline in self.pool.info.baselines.items()
        }

    async def _search(self, until: float) -> None:
        while time.monotonic() < until and (proposal := self.search.propose()):
            tokens, config = proposal
            outcome = await self.pool.time(tokens, config, may_drop=config != self.search.baselines[tokens])
            us, failure = (None, outcome) if isinstance(outcome, Failure) else (outcome, None)
            trial = Trial(tokens, config, us, failure)
            self._write(self._trials, trial)
            self.search.observe(trial)
            self._require_a_timing(after=MAX_FAILED_TRIALS)
            self._on_change()

    async def _rebenchmark(self, tokens: int, rank: int) -> None:
        baseline = self.search.baselines[tokens]
        for config in challengers(self.search.fastest(tokens), baseline)[rank : rank + 1]:
            if key_of(config) not in self._rebenchmarked[tokens]:
                outcome = await self.pool.rebenchmark(tokens, config, baseline)
                if isinstance(outcome, Failure):
                    self._write(self._rebenchmarks, Trial(tokens, config, None, outcome))
                else:
                    result = self._record_rounds(tokens, config, outcome)
                    self._write(self._rebenchmarks, Trial(tokens, config, result.us), rounds=asdict(outcome))

    def _require_a_timing(self, after: int) -> None:
        histories = self.search.history.values()
        if self.done >= after and not any(trial.us for history in histories for trial in history):
            first = next(trial.failure for history in histories for trial in history if trial.failure)
            raise RunFailure(f"All {self.done} trials failed, so use a new run.dir once this is fixed: {first.detail}")

    def _record_rounds(self, tokens: int, config: Config, rounds: Rounds) -> Rebenchmark:
        self._rebenchmarked[tokens][key_of(config)] = result = Rebenchmark.of(config, rounds)
        return result

    def _entries_of_stack(self, journal: Journal) -> list[dict[str, Any]]:
        stack = self.pool.info.stack.id
        return [entry for entry in journal.entries if entry["stack"] == stack]

    def _write(self, journal: Journal, trial: Trial, **extra: Any) -> None:
        entry = {"tokens": trial.tokens, "config": trial.config, "us": trial.us, "stack": self.pool.info.stack.id}
        failure = {"failure": trial.failure.kind, "detail": trial.failure.detail} if trial.failure else {}
        journal.append(entry | failure | extra)
