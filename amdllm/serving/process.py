"""An engine's server as a child of a replica."""

import fcntl
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from amdllm.config.serving_keys import API_KEY
from amdllm.hardware.masks import settle_masks_if_planned

PIPE_BYTES = 1 << 20
POLL_S = 0.2
# The gateway checks the key, and an engine that uses Ray joins as a job of its own.
NOT_INHERITED = (API_KEY, "VLLM_API_KEY", "RAY_JOB_ID", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RAYLET_PID")


class EngineProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        folder = tempfile.mkdtemp(prefix="amdllm-engine-", dir="/tmp")  # Short, and closed to other users.
        self.socket = str(Path(folder, "http"))
        self._output, writing = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        keeper = [sys.executable, "-m", "amdllm.serving.keeper", folder]
        self._keeper = subprocess.Popen(
            [*keeper, sys.executable, *command, f"--uds={self.socket}"],
            env=_environment(env), stdin=subprocess.PIPE, stdout=writing, stderr=writing, start_new_session=True,
        )  # fmt: skip
        os.close(writing)

    def output(self) -> Iterator[bytes]:
        """All that it has written since the last time, which may be nothing, until it has ended."""
        while True:
            if not select.select([self._output], [], [], POLL_S)[0]:
                yield b""
            elif data := os.read(self._output, PIPE_BYTES):
                yield data
            else:
                return

    def stop(self) -> None:
        assert self._keeper.stdin, "it is a pipe"
        self._keeper.stdin.close()

    def wait(self) -> int:
        return self._keeper.wait()


def _environment(planned: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    if env.get("OMP_NUM_THREADS") == "1":  # Ray's doing. `vllm serve` by itself would choose.
        del env["OMP_NUM_THREADS"]
    env |= {"PYTHONUNBUFFERED": "1", **planned}
    settle_masks_if_planned(env)
    return env
