"""Whether a folder is the same one on every node."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from amdllm.cluster.survey import PROBE_TIMEOUT_S, ask_nodes
from amdllm.problems import Refusal, refusal


def blind_nodes(folder: Path, names: Mapping[str, str], timeout_s: float = PROBE_TIMEOUT_S) -> list[str]:
    """The names, given by Ray's ids, of the nodes that do not see a new folder in this one, or cannot write there."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".seen.") as marker:
        shares, unanswered = ask_nodes(names, _can_write, Path(marker), timeout_s=timeout_s)
    if unanswered:
        raise Refusal(*unanswered)
    return [name for ray_id, name in names.items() if not shares[ray_id]]


def require_shared_folder(folder: Path, names: Mapping[str, str], key: str) -> None:
    if blind := blind_nodes(folder, names):
        message = f"{', '.join(blind)} cannot read and write {folder}, which every node of a run must share."
        raise refusal(message, key, fix=f"{key}=A_FOLDER_ON_SHARED_STORAGE")


def _can_write(folder: Path) -> bool:
    """With content, since a full disk still takes an empty file."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"seen")
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
