"""A model with a changed config.json, made without touching the original or the hub's cache."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")


def local_folder(model: str) -> Path:
    """The model's folder on this machine, downloaded if it is a hub name."""
    from huggingface_hub import snapshot_download

    return Path(model).resolve() if Path(model).is_dir() else partial_copy(model) or Path(snapshot_download(model))


def partial_copy(model: str) -> Path | None:
    """With the hub offline, its client refuses a cached model that lacks any file at all, even its README."""
    if "://" in model or model.startswith("builtin:") or os.access(model, os.F_OK):
        return None
    import huggingface_hub
    from huggingface_hub import constants, errors

    if not constants.HF_HUB_OFFLINE:
        return None
    try:
        huggingface_hub.snapshot_download(model, local_files_only=True)  # Its module loads only here.
    except (errors.LocalEntryNotFoundError, errors.HFValidationError) as cause:
        return Path(cause.snapshot_path) if hasattr(cause, "snapshot_path") else None
    return None


def write_overlay(folder: Path, original: Path, changes: Mapping[str, Any]) -> None:
    """Weights are linked. The rest is copied, for nodes that need only the tokenizer and never fetch the weights."""
    folder.mkdir()
    for path in original.iterdir():
        if path.suffix in WEIGHT_SUFFIXES or path.is_dir():
            (folder / path.name).symlink_to(path)
        else:
            shutil.copyfile(path, folder / path.name)
    config = json.loads((original / "config.json").read_text(encoding="utf-8"))
    (folder / "config.json").write_text(json.dumps(config | dict(changes), indent=2), encoding="utf-8")
