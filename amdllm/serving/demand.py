"""Tell Ray Serve's autoscaler of the load, which it would otherwise not see.

It counts the calls that are running or queued. So the load is held there as calls that do nothing, WEIGHT of them for
each replica's worth of requests.
"""

import math
import time
from collections import deque
from typing import Any

from amdllm.planning.scaling import Scaling

WEIGHT = 8
LIFE_S = 5.0  # Longer than Serve leaves between two samples, so that it sees even one short request.


class Demand:
    def __init__(self, handle: Any, scaling: Scaling) -> None:
        self._handle, self._scaling = handle, scaling
        self._calls: deque[tuple[float, Any]] = deque()

    def close(self) -> None:
        """Or Serve would wait for the calls before it stops a replica."""
        for _, call in self._calls:
            call.cancel()

    def show(self, requests: int) -> None:
        if self._scaling.least == self._scaling.most:
            return
        now = time.monotonic()
        while self._calls and now - self._calls[0][0] > LIFE_S:
            self._calls.popleft()[1].cancel()
        wanted = math.ceil(WEIGHT * min(requests / self._scaling.target, self._scaling.most + 1))
        self._calls.extend((now, self._handle.remote(2 * LIFE_S)) for _ in range(wanted - len(self._calls)))
