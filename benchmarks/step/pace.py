"""How fast the host runs Python during a step. Both sides wait for it, and on a shared host it can halve."""

import time
from statistics import median

EVERY_S, ROUNDS = 0.25, 20_000  # About a millisecond of work, or 0.4% of one core.


class Pace:
    def __init__(self) -> None:
        self._loops_ms: list[float] = []
        self._due = time.monotonic()

    def sample(self) -> None:
        """Does nothing until the next loop is due."""
        if time.monotonic() >= self._due:
            began = time.perf_counter()
            sum(number * number for number in range(ROUNDS))
            self._loops_ms.append(1e3 * (time.perf_counter() - began))
            self._due = time.monotonic() + EVERY_S

    def lap(self) -> float | None:
        """The median milliseconds of the loops since the last lap."""
        loops_ms, self._loops_ms = self._loops_ms, []
        return median(loops_ms) if loops_ms else None
