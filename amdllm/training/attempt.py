"""One start of training, in a child process that is Ray's driver.

Ray blocks or ends a driver whose head or node is lost, and frees a job's actors only when its driver leaves. So the
command keeps out of Ray, and every attempt is a job of its own.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from amdllm.cluster.actors import STACKS_TIMEOUT_S
from amdllm.cluster.processes import ending_descendants, uninterrupted
from amdllm.runs.events import Event
from amdllm.runs.faults import Fault
from amdllm.runs.training import TrainingRun
from amdllm.training.driver import Request
from amdllm.training.orders import Orders

CLEAN_UP_S = 20


@contextmanager
def begin_attempt(run: TrainingRun, is_restart: bool) -> Iterator["ChildAttempt"]:
    ours, theirs = Pipe()
    command = [sys.executable, "-c", "from amdllm.training.driver import main; main()", str(theirs.fileno())]
    with ending_descendants(), ours:
        with theirs:  # In a session of its own, a signal to the command's group leaves it time to save.
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        try:
            ours.send(Orders.of(run, is_restart))
            yield ChildAttempt(ours)
        finally:
            with uninterrupted(), suppress(subprocess.TimeoutExpired):
                child.terminate()
                child.wait(CLEAN_UP_S)


@dataclass
class ChildAttempt:
    """The child sends events, and last the exception that ended it, or None."""

    connection: Connection
    is_over: bool = False

    def next_event(self, timeout_s: float) -> Event | None:
        if not self.connection.poll(timeout_s):
            return None
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise Fault("Ray's driver lost its node or the head, or was killed.", may_pass=True) from None
        if isinstance(message, Exception):
            raise message
        self.is_over = message is None
        return message

    def save_and_stop(self) -> None:
        with suppress(OSError):
            self.connection.send(Request.SAVE_AND_STOP)

    def stacks(self) -> str:
        deadline = time.monotonic() + 2 * STACKS_TIMEOUT_S
        with suppress(EOFError, OSError):
            self.connection.send(Request.STACKS)
            while self.connection.poll(max(deadline - time.monotonic(), 0)):
                if isinstance(message := self.connection.recv(), str):
                    return message
        return "Ray's driver did not answer, as when its node or the head is frozen."
