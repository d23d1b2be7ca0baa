"""The public socket, and the HTTP server on it."""

import asyncio
import errno
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from amdllm.problems import reading_fault, refusal

BACKLOG = 4096
KEEP_ALIVE_S = 90  # Longer than clients keep an idle connection, so that none is closed as it is used again.


def bind(host: str, port: int) -> socket.socket:
    """Before anything starts, as a model may take minutes to load."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as cause:
        is_port = getattr(cause, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        key, fix = (
            ("serve.port", "serve.port=ANOTHER, or 0 for any") if is_port else ("serve.host", "serve.host=127.0.0.1")
        )
        reason = reading_fault(cause).partition(" (while")[0]
        raise refusal(f"Port {port} of {host} cannot be used: {reason}.", key, fix=fix) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}/v1"


def allow_many_connections() -> None:
    """The usual 1,024 open files are fewer than the requests of a few replicas."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


class HttpServer:
    """In a thread, which leaves signals to the command."""

    def __init__(self, gateway: Any, listener: socket.socket) -> None:
        import uvicorn
        import uvloop

        config = uvicorn.Config(
            gateway.app, lifespan="off", access_log=False, backlog=BACKLOG, timeout_keep_alive=KEEP_ALIVE_S
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(gateway, listener)), daemon=True)

    async def _serve(self, gateway: Any, listener: socket.socket) -> None:
        async with gateway.on_this_loop():
            await self._server.serve([listener])
            requests = asyncio.all_tasks() - {asyncio.current_task()}
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        """Cut off the requests that are still running."""
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(5)

    def drain(self, timeout_s: float) -> None:
        """Take no new connection, and let the running requests end."""
        self._server.should_exit = True
        self._thread.join(timeout_s)
