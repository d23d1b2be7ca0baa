"""Watch what a command's processes listen on, try to reach and leave behind."""

import socket
import uuid
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.support.commands import SHELL

needs_loopback_only = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="needs a network namespace with loopback alone"
)
# What a wrapper may have set to keep Ray and the hub quiet. The product must manage without.
QUIETING = ("RAY_", "VLLM_", "HF_HUB_", "GLOO_", "NCCL_", "WANDB_", "DO_NOT_TRACK")


class Watch:
    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.env = {"TEST_WATCH_MARK": self.mark, "SPT_NOENV": "1"}  # Or setproctitle overwrites the mark.
        self.listening = set()
        self.seen = set()

    def processes(self):
        marked = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_WATCH_MARK") == self.mark:
                    marked.append(process)
        return marked

    def kill(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()

    def sample(self):
        for process in self.processes():
            with suppress(psutil.Error):
                self.seen.add(process.pid)
                for connection in process.net_connections("inet"):
                    if connection.status == psutil.CONN_LISTEN:
                        self.listening.add((connection.laddr.ip, process.name()))

    def exposed(self):
        def is_loopback(text):
            address = ip_address(text)
            return (getattr(address, "ipv4_mapped", None) or address).is_loopback

        return {(address, name) for address, name in self.listening if not is_loopback(address)}


def guarded_env(scratch, *python_path):
    """A bare shell with an empty home, in which reaching out is noted in the returned file instead of done."""
    (scratch / "home").mkdir()
    attempts = scratch / "attempts.log"
    attempts.touch()
    env = {name: value for name, value in SHELL.items() if not name.startswith(QUIETING)}
    path = ":".join(map(str, [Path(__file__).with_name("network_guard"), *python_path]))
    return env | {"HOME": str(scratch / "home"), "PYTHONPATH": path, "NETWORK_GUARD_LOG": str(attempts)}, attempts
