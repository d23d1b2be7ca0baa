"""A run folder in the place of a model."""

import json
import os
from pathlib import Path
from typing import Any

from amdllm.problems import refusal

TRAINING_KINDS = ("train", "sft", "reward_model")


def model_of(name: str, key: str = "model") -> str:
    """The model folder of a run or an export, and any other name as it is. `key` is where the name was given."""
    named = _path(name)
    if (folder := wrapped_model(named)) != named:
        return str(folder)
    if _exists(named / "config.json") or not _exists(named / "run.json"):
        return name
    kind = _read(named / "run.json").get("kind", "train")
    if kind not in TRAINING_KINDS:
        message = f"{named} belongs to `amdllm {kind}`, which trains no model."
        raise refusal(message, key, fix=f"{key}= a model, or the run.dir of `amdllm sft`, `reward_model` or `train`")
    fix = f"let it finish: its `amdllm {kind}` command again, with run.dir={named}"
    if kind != "reward_model":
        fix += f". Or `amdllm export {named}` makes one of its newest checkpoint; then {key}={named / 'export'}"
    raise refusal(f"The run in {named} has no finished model.", key, fix=fix)


def wrapped_model(named: Path) -> Path:
    """A run and an export keep their model in a folder of its own."""
    return named / "model" if not _exists(named / "config.json") and _exists(named / "model/config.json") else named


def require_generator(model: str, key: str = "model") -> None:
    """Loaded as a language model, a reward model would get a random head, with no more than a line in the log."""
    architectures = _read(_path(model) / "config.json").get("architectures")
    if "ForSequenceClassification" in str(architectures):
        fix = f"{key}= the model that it was trained from; `amdllm train` takes it as reward.reward_model.model_path"
        raise refusal(f"{model} is a reward model, which scores text and cannot write any.", key, fix=fix)


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)


def _read(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or damaged. Whoever needs the file reports that."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
