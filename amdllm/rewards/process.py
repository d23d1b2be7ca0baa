"""One scoring process, as the process that started it sees it."""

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
from typing import Any

import psutil

from amdllm.rewards.scorer import Result
from amdllm.rewards.worker import Task, overdue

LOAD_TIMEOUT_S = 300
ASYNC_GRACE_S = 2.0  # A coroutine is cancelled at the deadline. Its process is killed only if that fails.


class ScoringError(Exception):
    pass


class LoadError(ScoringError):
    pass


class ProcessEndedError(ScoringError):
    pass


class ScoringProcess:
    def __init__(self, task: Task, env: Mapping[str, str], quiet: bool) -> None:
        self.is_alive, self.is_async = True, False
        self._task = task
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._replies: dict[int, Future] = {}
        self._heard_at = 0.0
        self._connection, theirs = Pipe()
        with theirs:
            self._child = _start_worker(theirs.fileno(), env, quiet)
        threading.Thread(target=self._listen, daemon=True).start()

    def load(self) -> None:
        try:
            self.is_async = self._ask(self._task, LOAD_TIMEOUT_S)
        except BaseException:
            self.kill()
            raise

    def score(self, call: Mapping[str, Any]) -> Result:
        return self._ask(dict(call), self._task.timeout_s, grace_s=ASYNC_GRACE_S if self.is_async else 0)

    def kill(self) -> None:
        """With whatever the scorer has started, such as the code under test, in its process group or another."""
        self.is_alive = False
        if self._child.returncode is not None:
            return
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self._child.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()

    def _ask(self, message: Any, timeout_s: float, grace_s: float = 0) -> Any:
        number, future = next(self._numbers), Future[Any]()
        self._replies[number] = future
        try:
            with self._sending:
                self._connection.send((number, message))
        except OSError:
            raise ProcessEndedError("its process had ended") from None
        if not self._arrives(future, timeout_s + grace_s):
            self.kill()
            raise ScoringError(overdue(timeout_s))
        if isinstance(reply := future.result(), str):
            raise ScoringError(reply)
        return reply

    def _arrives(self, future: Future, patience_s: float) -> bool:
        """Each reply renews the patience: calls queue up behind a coroutine that blocks, through no fault of theirs."""
        sent_at = time.monotonic()
        while not future.done() and (left_s := max(sent_at, self._heard_at) + patience_s - time.monotonic()) > 0:
            with suppress(TimeoutError):
                future.exception(left_s)
        return future.done()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, reply = self._connection.recv()
                self._heard_at = time.monotonic()
                self._replies.pop(number).set_result(reply)
        self.kill()
        self._child.communicate()
        with self._sending:
            self._connection.close()
        while self._replies:
            self._replies.popitem()[1].set_exception(ProcessEndedError(_ending(self._child.returncode)))


def _start_worker(socket: int, env: Mapping[str, str], quiet: bool) -> subprocess.Popen:
    """Unbuffered, so that what the scorer has printed outlives a kill."""
    output = subprocess.DEVNULL if quiet else None
    search_path = filter(None, [env.get("PYTHONPATH"), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-u", "-c", "from amdllm.rewards.worker import main; main()", str(socket)],
        env={**os.environ, **env, "PYTHONPATH": os.pathsep.join(search_path)},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[socket],
        start_new_session=True,
    )


def _ending(status: int) -> str:
    cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    return f"its process ended with {cause}"
