"""A model with a changed config.json, made without touching the original or the hub's cache."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")


def local_folder(model: str) -> Path:
    """The model's folder on this machine, downloaded if it is a hub name."""
    from huggingface_hub import snapshot_download

    return Path(model).resolve() if Path(model).is_dir() else Path(snapshot_download(model))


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
