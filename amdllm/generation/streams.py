"""Hand out tokens as they are sampled, to requests that come and go at any time."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Any

from amdllm.generation.engine import Completion, Request, has_ended, steps


@dataclass
class _Row:
    request: Request
    completion: Completion = field(default_factory=Completion)
    tokens: asyncio.Queue[int | Exception | None] = field(default_factory=asyncio.Queue)  # None is the end.
    handed_out: int = 0

    @property
    def is_running(self) -> bool:
        return not (self.completion.aborted or has_ended(self.request, self.completion))

    def hand_out(self) -> None:
        if len(self.completion.token_ids) > self.handed_out:
            self.handed_out += 1
            self.tokens.put_nowait(self.completion.token_ids[-1])
            if not self.is_running:
                self.tokens.put_nowait(None)


class Streams:
    """Those that arrive during one step form a batch. The batches take turns, so that none waits for another's end."""

    def __init__(self, model: Any, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self._waiting: list[_Row] = []
        self._batches: list[tuple[list[_Row], Iterator[bool]]] = []
        self._worker: asyncio.Task | None = None

    @property
    def running(self) -> int:
        return sum(row.is_running for rows, _ in self._batches for row in rows)

    async def tokens(self, request: Request) -> AsyncGenerator[int]:
        """Closing it ends the generation."""
        self._waiting.append(row := _Row(request))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            while (token := await row.tokens.get()) is not None:
                if isinstance(token, Exception):
                    raise token
                yield token
        finally:
            row.completion.aborted = True

    async def _work(self) -> None:
        while self._waiting or self._batches:
            self._admit()
            for rows, remaining in self._batches:
                await self._step(rows, remaining)
            self._batches = [batch for batch in self._batches if any(row.is_running for row in batch[0])]

    def _admit(self) -> None:
        waiting, room = [row for row in self._waiting if row.is_running], self._max_rows - self.running
        rows, self._waiting = waiting[:room], waiting[room:]
        if rows:
            requests, completions = [row.request for row in rows], [row.completion for row in rows]
            self._batches.append((rows, steps(self._model, requests, completions)))

    async def _step(self, rows: list[_Row], remaining: Iterator[bool]) -> None:
        try:
            await asyncio.to_thread(next, remaining, False)
        except Exception as cause:
            for row in rows:
                row.completion.aborted = True
                row.tokens.put_nowait(cause)
        else:
            for row in rows:
                row.hand_out()
