"""Which replica takes a request: the one with the fewest, or the first to have room."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from amdllm.serving.door import Address


class Pool:
    """For one event loop. Requests that must wait are taken in order."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._open: set[Address] = set()
        self._loads: Counter[Address] = Counter()
        self._waiting: deque[asyncio.Future[Address]] = deque()

    def add(self, address: Address) -> None:
        self._open.add(address)
        self._hand_out()

    def drop(self, address: Address) -> None:
        """Until it is added again, as a replica that lives soon is."""
        self._open.discard(address)

    @asynccontextmanager
    async def seat(self, deadline: float) -> AsyncIterator[Address]:
        """Raises TimeoutError if there is none by that time of the loop's."""
        self._waiting.append(given := asyncio.get_running_loop().create_future())
        self._hand_out()
        try:
            async with asyncio.timeout_at(deadline):
                address = await given
            yield address
        finally:
            if not given.cancelled():
                self._loads -= Counter([given.result()])
                self._hand_out()
            elif given in self._waiting:
                self._waiting.remove(given)

    def _hand_out(self) -> None:
        while self._waiting and self._open:
            if self._loads[address := min(self._open, key=self._loads.__getitem__)] >= self._batch:
                return
            if not (given := self._waiting.popleft()).cancelled():
                self._loads[address] += 1
                given.set_result(address)
