"""Run the checks in a child process, so that the report ends whatever becomes of them.

When its head freezes or dies, Ray blocks its driver in native code or ends it. A hung mount blocks it too.
"""

import multiprocessing
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from multiprocessing.connection import Connection

from amdllm.cluster.processes import ending_descendants
from amdllm.diagnosis.report import Check
from amdllm.problems import Refusal, error, first_line

CLEAN_UP_S = 5


def watched(checks: Generator[Check, None, None], patience_s: float) -> Generator[Check, None, None]:
    """The same checks. If the next one takes longer than `patience_s`, or never comes, an error is the last."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_send, args=(checks, sender))
    with ending_descendants(), receiver:
        child.start()
        sender.close()
        try:
            yield from _receive(receiver, patience_s)
        finally:
            child.terminate()
            child.join(CLEAN_UP_S)


def _send(checks: Generator[Check, None, None], sender: Connection) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):  # Ray and its processes write to both.
        os.dup2(nowhere, descriptor)
    with closing(checks):
        try:
            for check in checks:
                sender.send(check)
            sender.send(None)
        except Refusal as refused:
            sender.send(refused)
        except Exception as cause:
            sender.send(_unfinished(f"{type(cause).__name__}: {first_line(cause)}"))
            sender.send(None)


def _receive(receiver: Connection, patience_s: float) -> Iterator[Check]:
    try:
        while receiver.poll(patience_s):
            message = receiver.recv()
            if message is None:
                return
            if isinstance(message, Refusal):
                raise message
            yield message
        yield _unfinished(f"nothing answered for {patience_s:g} s.")
    except EOFError:
        yield _unfinished("their process died, as Ray's driver does when it loses its node or the head.")


def _unfinished(why: str) -> Check:
    fix = "see that Ray's head, this node and the run folder's storage respond; if they are only slow, raise --timeout"
    return Check("doctor", "did not finish", [error(f"The checks stopped here: {why}", fix=fix)])
