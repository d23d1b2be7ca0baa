"""Score in processes that can be killed, so that no answer can hang or crash a run."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from amdllm.rewards.process import LoadError, ProcessEndedError, ScoringError, ScoringProcess
from amdllm.rewards.scorer import Result
from amdllm.rewards.worker import Task

GROW_AFTER_S = 1.0  # A call that has waited this long for a free process starts another.
RELOAD_AFTER_S = 60.0  # Or each answer of a batch would wait for a failing load of its own.


class ScorerPool:
    """Safe to call from many threads. A process takes one call at a time, or any number for a coroutine function."""

    def __init__(self, task: Task, most_processes: int, env: Mapping[str, str] | None = None, quiet: bool = False):
        self._task, self._most, self._env, self._quiet = task, most_processes, env or {}, quiet
        self._processes: list[ScoringProcess] = []
        self._busy: set[ScoringProcess] = set()
        self._changed = threading.Condition()
        self._is_starting = False
        self._load_failure, self._no_start_before = "", 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()

    def load(self) -> bool:
        """Start a process. True if it holds a coroutine function."""
        with self._borrowed() as process:
            return process.is_async

    def score(self, call: Mapping[str, Any]) -> Result:
        with self._borrowed() as process:
            try:
                return process.score(call)
            except ProcessEndedError:
                if not process.is_async:  # There, another call may have been the cause.
                    raise
        with self._borrowed() as process:
            return process.score(call)

    @contextmanager
    def _borrowed(self) -> Iterator[ScoringProcess]:
        while not (process := self._take_or_begin_start()):
            self._start()
        try:
            yield process
        finally:
            with self._changed:
                self._busy.discard(process)
                self._changed.notify()

    def _take_or_begin_start(self) -> ScoringProcess | None:
        grow_at = time.monotonic() + GROW_AFTER_S
        with self._changed:
            while True:
                self._processes = [process for process in self._processes if process.is_alive]
                for process in self._processes:
                    if process.is_async or process not in self._busy:
                        self._busy.add(process)
                        return process
                now = time.monotonic()
                may_start = now >= self._no_start_before
                if not (self._processes or may_start):
                    raise LoadError(self._load_failure)
                is_short = not self._processes or (now >= grow_at and len(self._processes) < self._most)
                if is_short and may_start and not self._is_starting:
                    self._is_starting = True
                    return None
                self._changed.wait(GROW_AFTER_S)

    def _start(self) -> None:
        """A failure costs no answer while other processes live: the scorer may need what only one can have."""
        try:
            process = ScoringProcess(self._task, self._env, self._quiet)
            process.load()
            with self._changed:
                self._processes.append(process)
        except (ScoringError, OSError) as cause:
            self._load_failure, self._no_start_before = str(cause), time.monotonic() + RELOAD_AFTER_S
        finally:
            with self._changed:
                self._is_starting = False
                self._changed.notify_all()
