"""Gather requests that arrive one at a time into batches."""

import asyncio
from typing import Any

from amdllm.generation.engine import Completion, Request, generate

QUIET_S = 0.05  # A batch starts once no request has arrived for this long.


class Batcher:
    def __init__(self, model: Any, max_batch: int) -> None:
        self.model = model
        self._max_batch = max_batch
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []
        self._worker: asyncio.Task | None = None
        self._paused = False

    async def complete(self, request: Request) -> Completion:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        self._start()
        return await answer

    async def pause(self) -> None:
        """Cut the running batch short. Other requests wait for `resume`."""
        self._paused = True
        if self._worker:
            await self._worker

    def resume(self) -> None:
        self._paused = False
        self._start()

    def _start(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting and not self._paused:
            seen = 0
            while seen < len(self._waiting) < self._max_batch:
                seen = len(self._waiting)
                await asyncio.sleep(QUIET_S)
            batch, self._waiting = self._waiting[: self._max_batch], self._waiting[self._max_batch :]
            await self._answer(batch)

    async def _answer(self, batch: list[tuple[Request, asyncio.Future[Completion]]]) -> None:
        try:
            requests = [request for request, _ in batch]
            results: list[Any] = await asyncio.to_thread(generate, self.model, requests, lambda: self._paused)
        except Exception as error:
            results = [error] * len(batch)
        for (_, answer), result in zip(batch, results, strict=True):
            if not answer.cancelled():
                (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)
