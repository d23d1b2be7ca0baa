"""Interchangeable actors on one node. One that dies or hangs is replaced."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import ray

from amdllm.hardware.masks import settle_masks_if_planned
from amdllm.tuning.trials import Failure, Stack, UnfitWorkerError

START_TIMEOUT_S = 300


class Worker:
    def __init__(self, make: Callable[[], Any]) -> None:
        settle_masks_if_planned(os.environ)
        self._target = make()

    def call(self, only_on: Stack | None, method: str, *args: Any) -> Any:
        if only_on and self._target.stack != only_on:
            raise UnfitWorkerError(f"this {self._target.stack.device_name} differs from the node's first GPU")
        return getattr(self._target, method)(*args)


class WorkerLostError(Exception):
    """During a call. The cause may be the call's arguments, or the loss of the whole node."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.detail)
        self.failure = failure


class CrewGoneError(Exception):
    """No member is left, and none could be started."""


class Crew:
    def __init__(
        self, make: Callable[[], Any], size: int, options: dict[str, Any], on_shrink: Callable[[str], None] = print
    ) -> None:
        self.only_on: Stack | None = None
        self._start = lambda: ray.remote(Worker).options(**options).remote(make)
        self._on_shrink = on_shrink
        self._members: set[Any] = set()
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._admissions: list[asyncio.Task] = []
        self._why_gone: str | None = None
        for _ in range(size):
            self._recruit()

    async def call(self, method: str, *args: Any, timeout_s: float, retries: int = 0) -> Any:
        """`retries` is for workers that die. A hang has cost enough."""
        while True:
            actor = await self._take_idle()
            try:
                result = await asyncio.wait_for(actor.call.remote(self.only_on, method, *args), timeout_s)
            except (ray.exceptions.RayError, TimeoutError) as cause:
                if isinstance(unfit := getattr(cause, "cause", None), UnfitWorkerError):
                    self._retire(actor, str(unfit))
                    continue
                failure, retries = _failure(cause, timeout_s), retries - 1
                if not self._why_gone:
                    self._recruit()
                self._dismiss(actor, failure.detail)
                if retries < 0 or failure.kind == "hung":
                    raise WorkerLostError(failure) from None
            else:
                self._idle.put_nowait(actor)
                await asyncio.sleep(0)  # The actor gets its next call before the caller thinks about this result.
                return result

    async def started(self) -> None:
        """Until every member has started or been given up."""
        await asyncio.gather(*self._admissions)

    def disband(self, why: str) -> None:
        for admission in self._admissions:
            admission.cancel()
        for actor in list(self._members):
            self._dismiss(actor, why)

    async def _take_idle(self) -> Any:
        actor = await self._idle.get()
        if self._why_gone:
            self._idle.put_nowait(None)  # For the next that waits.
            raise CrewGoneError(self._why_gone)
        return actor

    def _recruit(self) -> None:
        actor = self._start()
        self._members.add(actor)
        self._admissions.append(asyncio.create_task(self._admit(actor)))

    async def _admit(self, actor: Any) -> None:
        try:
            await asyncio.wait_for(actor.__ray_ready__.remote(), START_TIMEOUT_S)
        except TimeoutError:
            self._retire(actor, f"no worker started within {START_TIMEOUT_S} s; another job may hold the node")
        except ray.exceptions.RayError as cause:
            print(cause)
            self._retire(actor, _failure(cause, START_TIMEOUT_S).detail)
        else:
            self._idle.put_nowait(actor)

    def _retire(self, actor: Any, why: str) -> None:
        self._dismiss(actor, why)
        if self._members:
            self._on_shrink(why)

    def _dismiss(self, actor: Any, why: str) -> None:
        ray.kill(actor)
        self._members.discard(actor)
        if not self._members and not self._why_gone:
            self._why_gone = why
            self._idle.put_nowait(None)


def _failure(cause: Exception, timeout_s: float) -> Failure:
    if isinstance(cause, ray.exceptions.RayTaskError):
        return Failure("crashed", f"{type(cause.cause).__name__}: {str(cause.cause).strip()}"[:300])
    if isinstance(cause, TimeoutError):
        return Failure("hung", f"no answer within {timeout_s:g} s")
    return Failure("crashed", str(cause).strip().splitlines()[-1][:300])
