"""aiter's build locks. One that outlives its owner can make every later start wait for ever.

A builder keeps its lock open. Since 0.1.18 it also writes its process id and host there, and a waiter breaks the lock
if that host is its own and no process has that id. Older releases write nothing and break nothing.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from amdllm.hardware.node import package_folder

NINJA_LOCK = ".ninja_lock"
PATTERNS = ("lock_*", "*/lock", "*/*.lock", "*/build/lock", f"*/build/{NINJA_LOCK}")
MERGED_TABLES = Path("/tmp/aiter_configs")
LONGEST_BUILD_S = 3600


@dataclass(frozen=True)
class Lock:
    path: str
    blocks: bool  # Otherwise its owner may be at work out of sight, or aiter may break it.


def unheld_locks() -> list[Lock]:
    """Those that no process in sight holds."""
    found = [path for folder in _build_folders() for pattern in PATTERNS for path in folder.glob(pattern)]
    paths = sorted({path.resolve() for path in [*found, *MERGED_TABLES.glob("*.lock")] if path.is_file()})
    held = _open_files() if paths else set()
    locks = []
    for path in paths:
        guard = path.with_name("lock") if path.name == NINJA_LOCK else path  # ninja runs under aiter's lock.
        if guard not in held:
            with suppress(OSError):  # Released meanwhile.
                locks.append(Lock(str(path), _blocks(path)))
    return locks


def _build_folders() -> Iterator[Path]:
    home = Path.home() / ".aiter"
    yield Path(os.environ.get("AITER_ROOT_DIR", home), "build")
    if chosen := os.environ.get("AITER_JIT_DIR"):
        yield Path(chosen, "build")
    elif package := package_folder("aiter"):
        yield (package if os.access(package / "jit", os.W_OK) else home) / "jit" / "build"


def _open_files() -> set[Path]:
    processes = psutil.process_iter(["open_files"], ad_value=())
    return {Path(file.path) for process in processes for file in process.info["open_files"]}


def _blocks(lock: Path) -> bool:
    if lock.name == NINJA_LOCK:  # It marks a build that was cut short, and ninja does not wait for it.
        return False
    status, words = lock.stat(), lock.read_text(errors="replace").split()
    pid, host = words[:2] if len(words) > 1 else ("", "")
    is_in_sight = host in ("", socket.gethostname()) and os.geteuid() in (0, status.st_uid)
    if not is_in_sight:
        return time.time() - status.st_mtime > LONGEST_BUILD_S
    # Containers on the host's network share its name and reuse low ids, so a stranger can pass for the owner.
    return not pid.isdecimal() or Path("/proc", pid).exists()
