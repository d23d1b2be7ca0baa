"""A tuning run as it goes."""

import time
from datetime import timedelta
from statistics import geometric_mean

from amdllm.problems import counted
from amdllm.runs.bar import Bar
from amdllm.runs.tuning import TuningRun
from amdllm.tuning.journal import Journal
from amdllm.tuning.search import Search
from amdllm.tuning.session import Session

REDRAW_S, LINE_S = 0.25, 5


class Progress:
    def __init__(self, bar: Bar, run: TuningRun, budget_s: float | None) -> None:
        self._bar, self._run, self._budget_s = bar, run, budget_s
        self._sessions: list[Session] = []
        self._start_s = self._drawn_s = self._line_s = 0.0

    def follow(self, sessions: list[Session], journal: Journal) -> None:
        self._sessions, self._start_s = sessions, time.monotonic()
        for session in sessions:
            pool = session.pool
            source = "recorded timings" if self._run.plan.recording else counted(pool.gpus, "GPU")
            self._bar.console.print(
                f"{pool.briefing.stack.device_name}: {source}, {len(session.search.space):,} configs"
            )
        stacks = {session.pool.briefing.stack.id for session in sessions}
        if resumed := sum(session.resumed for session in sessions):
            self._bar.console.print(f"resumed after {resumed:,} trials")
        if stale := sum(entry["stack"] not in stacks for entry in journal.entries):
            self._bar.notice(f"{stale:,} earlier trials are stale: they ran on another GPU, Triton, vLLM or torch.")
        if journal.unreadable:
            self._bar.notice(f"{journal.unreadable} lines of {journal.path} cannot be read, and are passed over.")

    def update(self) -> None:
        now, searching = time.monotonic(), any(session.is_searching for session in self._sessions)
        if searching and now < self._drawn_s + REDRAW_S:
            return
        done = sum(session.done for session in self._sessions)
        planned = sum(session.search.planned() for session in self._sessions)
        elapsed_s, new = now - self._start_s, done - sum(session.resumed for session in self._sessions)
        left_s = elapsed_s * (planned - done) / max(new, 1)
        left_s = max(min(left_s, self._budget_s - elapsed_s), 0) if self._budget_s else left_s
        self._drawn_s, worth_a_line = now, not searching or now > self._line_s + LINE_S
        if worth_a_line:
            self._line_s = now
            self._run.update(step=done)
        self._bar.move(elapsed_s, elapsed_s + left_s)
        if searching:
            speed_up = geometric_mean(ratio for session in self._sessions for ratio in _speed_ups(session.search))
            figures = f"{speed_up:.2f}x before re-timing  {timedelta(seconds=round(left_s))} left"
            self._bar.say(f"trial {done:,}" + ("" if self._budget_s else f"/{planned:,}"), figures, worth_a_line)
        else:
            self._bar.say(f"timing the best of {done:,} trials again")


def _speed_ups(search: Search) -> list[float]:
    ratios = []
    for tokens, trials in search.history.items():
        baseline_us = next((trial.us for trial in trials if trial.config == search.baselines[tokens]), None)
        ratios.append(baseline_us / min(trial.us for trial in trials if trial.us) if baseline_us else 1.0)
    return ratios
