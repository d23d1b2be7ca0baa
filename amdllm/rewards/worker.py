"""A scoring process. It answers calls from the process that started it, and dies with that one."""

import asyncio
import ctypes
import inspect
import signal
import sys
import sysconfig
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from amdllm.rewards.scorer import Function, Result, Scorer

PR_SET_PDEATHSIG = 1
_NOT_THE_USERS = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))


@dataclass(frozen=True)
class Task:
    scorer: Scorer
    timeout_s: float
    constants: dict[str, Any]  # Arguments of every call that are too large to send with each.
    off_main_thread: bool = False


def serve(connection: Connection) -> None:
    """Each reply is a call's number with its result, or with the text of its failure."""
    task: Task = connection.recv()
    try:
        function = task.scorer.load()
    except (Exception, SystemExit) as cause:
        connection.send(describe(cause))
        return
    connection.send(is_async := inspect.iscoroutinefunction(function))
    if is_async:
        asyncio.run(_serve_concurrently(connection, function, task))
    elif task.off_main_thread:
        ThreadPoolExecutor().submit(_serve_in_turn, connection, function, task).result()
    else:
        _serve_in_turn(connection, function, task)


def describe(cause: BaseException) -> str:
    """With the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(cause.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}{place}"


def _serve_in_turn(connection: Connection, function: Function, task: Task) -> None:
    while True:
        number, call = connection.recv()
        try:
            reply: Result | str = function(**call, **task.constants)
        except Exception as cause:
            reply = describe(cause)
        connection.send((number, reply))


async def _serve_concurrently(connection: Connection, function: Function, task: Task) -> None:
    async def answer(number: int, call: dict[str, Any]) -> None:
        try:
            async with asyncio.timeout(task.timeout_s) as deadline:
                reply = await function(**call, **task.constants)
        except Exception as cause:
            reply = overdue(task.timeout_s) if deadline.expired() else describe(cause)
        connection.send((number, reply))

    async with asyncio.TaskGroup() as group:
        while True:
            group.create_task(answer(*await asyncio.to_thread(connection.recv)))


def overdue(timeout_s: float) -> str:
    return f"no result within {timeout_s:g} s"


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
