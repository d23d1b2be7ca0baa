"""Which parts of the tuned path a run wants. Planning reads its keys, and a worker one variable."""

import os
from collections.abc import Mapping

VARIABLE = "AMDLLM_TUNED_PATH"


def wanted_parts(keys: Mapping[str, bool]) -> list[str]:
    """Takes the keys under `tuned_path`."""
    return [name for name, wanted in keys.items() if wanted and keys["enabled"] and name != "enabled"]


def is_wanted(part: str) -> bool:
    """In a process of the run."""
    return part in os.environ.get(VARIABLE, "").split(",")
