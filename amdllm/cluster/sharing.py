"""Whether a folder is the same one on every node."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from amdllm.cluster.survey import PROBE_TIMEOUT_S, on_nodes


def blind_nodes(folder: Path, names: Mapping[str, str]) -> list[str]:
    """The names, given by Ray's ids, of the nodes that do not see a new folder in this one, or cannot write there."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".seen.") as marker:
        shares = on_nodes(list(names), _can_write, Path(marker), timeout_s=PROBE_TIMEOUT_S) if names else []
    return [name for name, sees in zip(names.values(), shares, strict=True) if not sees]


def _can_write(folder: Path) -> bool:
    try:
        with tempfile.NamedTemporaryFile(dir=folder):
            return True
    except OSError:
        return False
