"""aiter's build locks. One that outlives its owner makes every later start wait for ever."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

PATTERNS = ("lock_*", "*/lock", "*/build/lock", "*/build/.ninja_lock")
LONGEST_BUILD_S = 3600  # After this, a lock whose owner cannot be asked counts as stale.


def stale_locks(env: Mapping[str, str] = os.environ) -> list[str]:
    return [str(lock) for folder in _build_folders(env) for lock in _locks(folder) if not _is_held(lock, folder)]


def _build_folders(env: Mapping[str, str]) -> Iterator[Path]:
    home, spec = Path(env.get("HOME", "/"), ".aiter"), find_spec("aiter")
    installed = [Path(spec.origin).with_name("jit")] if spec and spec.origin else []
    roots = [Path(env["AITER_JIT_DIR"])] if env.get("AITER_JIT_DIR") else [*installed, home / "jit"]
    return (root / "build" for root in dict.fromkeys([*roots, Path(env.get("AITER_ROOT_DIR") or home)]))


def _locks(folder: Path) -> list[Path]:
    return sorted({path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()})


def _is_held(lock: Path, folder: Path) -> bool:
    """A lock names its owner's process and host, except ninja's and those of older releases."""
    try:
        written, (pid, host, *_) = lock.stat().st_mtime, [*lock.read_text(errors="replace").split(), "", ""]
    except OSError:  # Released meanwhile.
        return True
    if pid.isdecimal() and host == socket.gethostname():
        # Containers on the host's network share its name and reuse low numbers, so the owner must also be older.
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).create_time() <= written + 1
        return False
    if host:
        return time.time() - written < LONGEST_BUILD_S
    return _is_building(folder) or time.time() - written < 10


def _is_building(folder: Path) -> bool:
    working = (process.info["cwd"] for process in psutil.process_iter(["cwd"]))
    return any(cwd and Path(cwd).is_relative_to(folder.resolve()) for cwd in working)
