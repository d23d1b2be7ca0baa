"""A replica of Ray Serve's. It holds the GPUs, keeps an engine's server on them, and opens a door to that.

It ends when its engine does, and Serve then replaces it.
"""

import asyncio
import os
import socket
import threading
from contextlib import suppress
from typing import Any

import aiohttp
import ray
from ray import serve

from amdllm.serving import internals, reports
from amdllm.serving.door import Door
from amdllm.serving.listening import allow_many_connections
from amdllm.serving.process import EngineProcess

ASK_EVERY_S = 2.0
SILENCE_S = 120.0  # An engine that leaves a question unanswered for this long is taken for frozen.


class Replica:
    async def __init__(self, command: list[str], env: dict[str, str], queue: Any) -> None:  # type: ignore[misc]
        internals.open_no_grpc_port()
        context, runtime = serve.get_replica_context(), ray.get_runtime_context()
        self._app, self._name, self._queue = context.app_name, context.replica_id.unique_id, queue
        self._is_up = self._is_stopping = False
        self._is_announced = threading.Event()
        self._watching: asyncio.Task | None = None
        self._engine = EngineProcess(command, env | {"RAY_ADDRESS": runtime.gcs_address})
        ready = reports.Ready(self._name, socket.gethostname(), os.getpid(), runtime.get_accelerator_ids()["GPU"])
        self._reporter = threading.Thread(target=self._report, args=[ready], daemon=True)
        self._reporter.start()
        connector = aiohttp.UnixConnector(self._engine.socket, force_close=True)
        self._http = aiohttp.ClientSession("http://engine", connector=connector)
        while await self._ask("/health") is None:
            await asyncio.sleep(0.1)
        allow_many_connections()
        self._door, self._is_up = Door(ray.util.get_node_ip_address(), self._engine.socket), True
        await asyncio.to_thread(self._is_announced.wait)
        self._watching = asyncio.create_task(self._watch())

    async def __call__(self, hold_s: float) -> None:
        """See demand.py."""
        await asyncio.sleep(hold_s)

    async def __del__(self) -> None:
        """Serve awaits this, for `serve.drain_s` at most, and frees the GPUs afterwards."""
        self._is_stopping = True
        if self._watching:
            self._watching.cancel()
            await self._door.close()
        self._engine.stop()
        await self._http.close()
        await asyncio.to_thread(self._reporter.join)

    async def _ask(self, path: str) -> str | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(path, timeout=aiohttp.ClientTimeout(SILENCE_S)) as answer:
                return await answer.text() if answer.ok else None
        return None

    async def _watch(self) -> None:
        while await self._ask("/health") is not None:
            alive = reports.Alive(self._name, self._door.address, await self._ask("/metrics") or "")
            await asyncio.to_thread(self._post, alive)
            await asyncio.sleep(ASK_EVERY_S)
        self._engine.stop()

    def _report(self, ready: reports.Ready) -> None:
        was_up = False
        for data in self._engine.output():
            if data:
                self._post(reports.Output(self._name, data))
            if was_up and not self._is_announced.is_set():  # A read later, so that the log of its start goes first.
                self._post(ready)
                self._is_announced.set()
            was_up = self._is_up
        self._post(reports.Ended(self._name, self._engine.wait(), self._is_stopping))
        if not self._is_stopping:
            os._exit(1)

    def _post(self, report: reports.Report) -> None:
        try:
            self._queue.put(report)
        except ray.exceptions.ActorDiedError:  # The command was killed, and the app would hold its GPUs for ever.
            if not self._is_stopping:
                self._is_stopping = True
                threading.Thread(target=serve.delete, args=[self._app], daemon=True).start()
        except ray.exceptions.ActorUnavailableError:
            pass
