"""A cache on disk of what planning has found out about files and packages. Deleting it loses only time."""

import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from amdllm.core.files import replacing

T = TypeVar("T")


def cached_on_disk(subject: Any, compute: Callable[[], T], is_worth_keeping: Callable[[T], bool] = lambda _: True) -> T:
    """The result of `compute`, cached under the repr of `subject`, which must change whenever the result could."""
    name = hashlib.sha256(repr((_own_code(), subject)).encode()).hexdigest()
    path = cache_root() / "plans" / f"{name}.pickle"
    with suppress(Exception):  # A damaged pickle can raise anything.
        return pickle.loads(path.read_bytes())
    result = compute()
    if is_worth_keeping(result):
        with suppress(OSError), replacing(path) as scratch:
            scratch.write_bytes(pickle.dumps(result))
    return result


def stamp(path: Path | None) -> tuple[str, int, int, int] | None:
    """What identifies a version of a file. It includes ctime, because `cp -p`, rsync and tar set mtime back."""
    if not path or not path.is_file():
        return None
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "amdllm")
    return Path(os.environ.get("AMDLLM_CACHE") or usual)


@cache
def _own_code() -> list[Any]:
    """Stamps of the code that computes the results, so that an upgrade invalidates them."""
    package, parts = Path(__file__).parents[1], ("data", "models", "rewards", "tuned_path")
    return [stamp(path) for part in parts for path in sorted((package / part).glob("*.py"))]
