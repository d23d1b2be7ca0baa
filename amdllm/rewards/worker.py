"""The child process of a scorer pool: it loads the scorer, and replies to the pool's calls."""

import asyncio
import inspect
import sys
import sysconfig
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from amdllm.core.child import ChildError
from amdllm.core.secrets import without_secrets
from amdllm.rewards.scorer import Function, Result, Scorer

OVERDUE = "no result within"
_LIBRARY_PATHS = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))


@dataclass(frozen=True)
class Task:
    scorer: Scorer
    timeout_s: float
    constants: dict[str, Any]  # Arguments of every call that are too large to send with each.
    like_verl: bool = False  # For the dry run of a function that verl will load itself, and call off the main thread.


def serve(connection: Connection, task: Task) -> None:
    """Load the scorer and send whether it is async. Then reply to each call with a result, or a failure's cause."""
    try:
        scorer = task.scorer.with_saved_code()
        if not task.like_verl:  # The scorer's folders go last, as they may hold a math_verify.py.
            folders = (scorer.file and scorer.file.parent, scorer.copy)
            sys.path += [str(folder.absolute()) for folder in folders if folder]
        function = scorer.load(task.timeout_s)
    except BaseException as cause:
        raise ChildError(describe(cause)) from None
    is_async = inspect.iscoroutinefunction(function)
    connection.send(is_async)
    if is_async:
        asyncio.run(_serve_concurrently(connection, function, task))
    elif task.like_verl:
        ThreadPoolExecutor().submit(_serve_in_turn, connection, function, task).result()
    else:
        _serve_in_turn(connection, function, task)


def describe(cause: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed through."""
    frames = traceback.extract_tb(cause.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
    place = f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
    return f"{type(cause).__name__}: {' '.join(without_secrets(str(cause)).split())[:450]}{place}"


def overdue(timeout_s: float) -> str:
    return f"{OVERDUE} {timeout_s:g} s"


def _serve_in_turn(connection: Connection, function: Function, task: Task) -> None:
    while True:
        number, call = connection.recv()
        try:
            if task.like_verl:  # verl passes no prompt.
                call.pop("prompt", None)
            reply: Result | str = function(**call, **task.constants)
        except BaseException as cause:  # Such as the exit() of code under test, or math-verify's timeout.
            reply = describe(cause)
        connection.send((number, reply))


async def _serve_concurrently(connection: Connection, function: Function, task: Task) -> None:
    async def reply_to(number: int, call: dict[str, Any]) -> None:
        try:
            async with asyncio.timeout(task.timeout_s) as deadline:
                reply = await function(**call, **task.constants)
        except BaseException as cause:
            reply = overdue(task.timeout_s) if deadline.expired() else describe(cause)
        connection.send((number, reply))

    listener = ThreadPoolExecutor(1)  # The scorer may fill the loop's own threads.
    async with asyncio.TaskGroup() as group:
        while True:
            number, call = await asyncio.wrap_future(listener.submit(connection.recv))
            group.create_task(reply_to(number, call))
