"""Score in processes that can be killed, so that no answer can hang or crash a run."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Self

from amdllm.rewards.scorer import Result
from amdllm.rewards.worker import Task, overdue

LOAD_TIMEOUT_S = 300
GROW_AFTER_S = 1.0  # A call that has waited this long for a free process starts another.
ASYNC_GRACE_S = 2.0  # A coroutine is cancelled at the deadline. Its process is killed only if that fails.


class ScoringError(Exception):
    pass


class LoadError(ScoringError):
    pass


class _ProcessEndedError(ScoringError):
    pass


class ScorerPool:
    """Safe to call from many threads. A process takes one call at a time, or any number for a coroutine function."""

    def __init__(self, task: Task, most_processes: int, env: Mapping[str, str] | None = None, quiet: bool = False):
        self._task, self._most, self._env, self._quiet = task, most_processes, env or {}, quiet
        self._processes: list[_Process] = []
        self._changed = threading.Condition()
        self._is_starting = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()

    def load(self) -> bool:
        """Start a process. True if it holds a coroutine function."""
        process = self._take()
        self._give_back(process)
        return process.is_async

    def score(self, call: Mapping[str, Any], may_retry: bool = True) -> Result:
        process = self._take()
        try:
            return process.score(call)
        except _ProcessEndedError:
            if not (process.is_async and may_retry):  # There, another call may have been the cause.
                raise
        finally:
            self._give_back(process)
        return self.score(call, may_retry=False)

    def _take(self) -> "_Process":
        began = time.monotonic()
        with self._changed:
            while True:
                self._processes = [process for process in self._processes if process.is_alive]
                for process in self._processes:
                    if process.is_async or not process.is_busy:
                        process.is_busy = True
                        return process
                is_short = time.monotonic() - began >= GROW_AFTER_S and len(self._processes) < self._most
                if not self._is_starting and (is_short or not self._processes):
                    self._is_starting = True
                    break
                self._changed.wait(GROW_AFTER_S)
        started = []
        try:
            started.append(_Process(self._task, self._env, self._quiet))
            return started[0]
        finally:
            with self._changed:
                self._is_starting = False
                self._processes += started
                self._changed.notify_all()

    def _give_back(self, process: "_Process") -> None:
        with self._changed:
            process.is_busy = False
            self._changed.notify()


class _Process:
    def __init__(self, task: Task, env: Mapping[str, str], quiet: bool) -> None:
        self.is_alive = self.is_busy = True
        self._timeout_s = task.timeout_s
        self._numbers, self._sending = itertools.count(1), threading.Lock()
        self._replies: dict[int, Future] = {0: Future()}
        loaded = self._replies[0]
        self._child: subprocess.Popen | None = None
        threading.Thread(target=self._run, args=(task, env, quiet), daemon=True).start()
        try:
            reply = loaded.result(LOAD_TIMEOUT_S)
        except (TimeoutError, ScoringError) as cause:
            reply = str(cause) or overdue(LOAD_TIMEOUT_S)
        except BaseException:
            self.kill()
            raise
        if isinstance(reply, str):
            self.kill()
            raise LoadError(reply)
        self.is_async: bool = reply

    def score(self, call: Mapping[str, Any]) -> Result:
        number, future = next(self._numbers), Future[Result | str]()
        self._replies[number] = future
        deadline_s = self._timeout_s + ASYNC_GRACE_S * self.is_async
        try:
            with self._sending:
                self._connection.send((number, dict(call)))
            reply = future.result(deadline_s)
        except TimeoutError:
            self.kill()
            raise ScoringError(overdue(self._timeout_s)) from None
        except OSError:
            raise _ProcessEndedError("its process had ended") from None
        if isinstance(reply, str):
            raise ScoringError(reply)
        return reply

    def kill(self) -> None:
        """With whatever the scorer has started, such as the code under test."""
        self.is_alive = False
        if self._child and self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _run(self, task: Task, env: Mapping[str, str], quiet: bool) -> None:
        """The kernel kills the child when the thread that started it ends, so this one lasts as long as the child."""
        self._connection, theirs = Pipe()
        command = [sys.executable, "-c", "from amdllm.rewards.worker import main; main()", str(theirs.fileno())]
        output = subprocess.DEVNULL if quiet else None
        try:
            with theirs:
                self._child = subprocess.Popen(
                    command, env={**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path)},
                    stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )  # fmt: skip
            self._connection.send(task)
            reply = 0, self._connection.recv()
            while True:
                self._replies.pop(reply[0]).set_result(reply[1])
                reply = self._connection.recv()
        except (EOFError, OSError) as cause:
            self.kill()
            ending = f"its process ended with status {self._child.wait()}" if self._child else str(cause)
            with self._sending:
                self._connection.close()
            while self._replies:
                self._replies.popitem()[1].set_exception(_ProcessEndedError(ending))
