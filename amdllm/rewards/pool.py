"""Score in processes that can be killed, so that no response can hang or crash a run."""

import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

from amdllm.core.child import Child, ChildError
from amdllm.rewards.scorer import Result
from amdllm.rewards.worker import Task, overdue, serve

LOAD_TIMEOUT_S = 300
ASYNC_GRACE_S = 2.0  # A coroutine is cancelled at the deadline. Its process is killed only if that fails.
GROW_AFTER_S = 1.0  # A call that has waited this long for a free process starts another.
RELOAD_AFTER_S = 60.0  # Or each response of a batch would wait for a failing load of its own.


class ScoringError(Exception):
    pass


class LoadError(ScoringError):
    pass


class ProcessEndedError(ScoringError):
    pass


class ScoringProcess:
    """A child that has loaded the scorer, and the calls that wait for its replies."""

    def __init__(self, task: Task, env: Mapping[str, str], streams: Mapping[str, int]) -> None:
        self._timeout_s, self._numbers = task.timeout_s, itertools.count()
        self._replies: dict[int, Future[Result | str]] = {}
        self._replied_at = 0.0
        self._child = Child(serve, task, env={**os.environ, **env}, **streams)  # type: ignore[arg-type]
        try:
            self.is_async = self._wait_until_loaded()
        except BaseException:
            self._child.close()
            raise
        self.is_alive = True
        threading.Thread(target=self._listen, daemon=True).start()

    def score(self, call: Mapping[str, Any]) -> Result:
        number, future = next(self._numbers), Future[Result | str]()
        self._replies[number] = future
        if not self.is_alive:
            raise ProcessEndedError("its process had ended")
        self._child.send((number, dict(call)))
        if not self._arrives(future, self._timeout_s + (ASYNC_GRACE_S if self.is_async else 0)):
            self.kill()
            raise ScoringError(overdue(self._timeout_s))
        if isinstance(reply := future.result(), str):
            raise ScoringError(reply)
        return reply

    def kill(self) -> None:
        """End the process, and whatever the scorer has started, such as the code under test."""
        self.is_alive = False
        self._child.stop()
        self._child.wait()

    def _wait_until_loaded(self) -> bool:
        try:
            return self._child.receive(LOAD_TIMEOUT_S)
        except TimeoutError:
            raise LoadError(overdue(LOAD_TIMEOUT_S)) from None
        except ChildError as cause:
            raise LoadError(str(cause)) from None

    def _arrives(self, future: Future, timeout_s: float) -> bool:
        """Wait for a reply. Any other reply restarts the timeout, since calls queue behind a coroutine that blocks."""
        sent_at = time.monotonic()
        while not future.done() and (waited_s := time.monotonic() - max(sent_at, self._replied_at)) < timeout_s:
            with suppress(TimeoutError):
                future.exception(timeout_s - waited_s)
        return future.done()

    def _listen(self) -> None:
        try:
            while True:
                number, reply = self._child.receive()
                self._replied_at = time.monotonic()
                self._replies.pop(number).set_result(reply)
        except ChildError as cause:
            self.is_alive = False
            self._child.close()
            while self._replies:
                self._replies.popitem()[1].set_exception(ProcessEndedError(str(cause)))


class ScorerPool:
    """A thread-safe pool of scoring processes. Each takes one call at a time, or any number if it is async."""

    def __init__(self, task: Task, max_processes: int, env: Mapping[str, str] | None = None, **streams: int):
        """`streams` are the processes' `stdout` and `stderr`, as `subprocess` takes them."""
        self._task, self._max_processes, self._env, self._streams = task, max_processes, env or {}, streams
        self._processes: list[ScoringProcess] = []
        self._busy: set[ScoringProcess] = set()
        self._changed = threading.Condition()
        self._slots = threading.Semaphore(task.scorer.max_calls) if task.scorer.max_calls else nullcontext()
        self._is_starting = False
        self._load_failure, self._no_start_before = "", 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()

    def load(self) -> bool:
        """Start a process, and return whether the scorer is a coroutine function."""
        with self._acquired() as process:
            return process.is_async

    def score(self, call: Mapping[str, Any]) -> Result:
        with self._slots:
            return self._score(call)

    def _score(self, call: Mapping[str, Any]) -> Result:
        with self._acquired() as process:
            try:
                return process.score(call)
            except ProcessEndedError:
                if not process.is_async:  # In a shared process, another call may have been the cause.
                    raise
        with self._acquired() as process:
            return process.score(call)

    @contextmanager
    def _acquired(self) -> Iterator[ScoringProcess]:
        while not (process := self._take_or_begin_start()):
            self._start()
        try:
            yield process
        finally:
            with self._changed:
                self._busy.discard(process)
                self._changed.notify()

    def _take_or_begin_start(self) -> ScoringProcess | None:
        """Wait for a free process, and mark it busy. None means that the caller is to start another."""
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
                needs_another = not self._processes or (now >= grow_at and len(self._processes) < self._max_processes)
                if needs_another and may_start and not self._is_starting:
                    self._is_starting = True
                    return None
                self._changed.wait(GROW_AFTER_S)

    def _start(self) -> None:
        """Add a process. If that fails, calls go on to the others: a scorer may need what only one can have."""
        try:
            process = ScoringProcess(self._task, self._env, self._streams)
            with self._changed:
                self._processes.append(process)
        except (ScoringError, OSError) as cause:
            self._load_failure, self._no_start_before = str(cause), time.monotonic() + RELOAD_AFTER_S
        finally:
            with self._changed:
                self._is_starting = False
                self._changed.notify_all()
