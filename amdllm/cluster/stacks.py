"""The Python stacks of running processes, with no debugger. Containers seldom allow one to attach."""

import faulthandler
import os
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

NAME, ANSWER_S = "amdllm-stacks", 1.0
SIGNAL = signal.SIGRTMIN + 7


def offer_stacks() -> None:
    """On SIGNAL, write them to a file in memory. A process that has that file open is safe to signal."""
    faulthandler.register(SIGNAL, os.memfd_create(NAME), all_threads=True)


def read_stacks(names: Mapping[int, str]) -> str:
    """Of these processes of this machine and their descendants, such as vLLM's engines. `names` is by process id."""
    labels, files = {}, {}
    for pid, name in names.items():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for member in (process, *process.children(recursive=True)):
                labels[member.pid] = f"{name}{'' if member is process else ', a child'}, {member.status()}"
    for pid in labels:
        with suppress(OSError, StopIteration):
            files[pid] = next(path for path in Path(f"/proc/{pid}/fd").iterdir() if _is_ours(path))
            os.kill(pid, SIGNAL)
    time.sleep(ANSWER_S)
    host = socket.gethostname()
    return "".join(f"--- {host}, process {pid}: {label}\n{_content(files.get(pid))}" for pid, label in labels.items())


def _is_ours(descriptor: Path) -> bool:
    with suppress(OSError):
        return NAME in str(descriptor.readlink())
    return False


def _content(file: Path | None) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace") if file else ""
    return ""
