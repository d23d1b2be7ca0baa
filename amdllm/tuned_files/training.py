"""Tuned tiles for the trainer's experts: their file, and how they reach a worker and show in its log."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from amdllm.core.runs.documents import read_document

TILES_FILE, TILES_FORMAT = "training.json", 1
TILES_VARIABLE = "AMDLLM_TRAINING_TILES"
GEMMS = ("gate_up", "down", "d_activations", "d_hidden", "d_down_weights", "d_gate_up_weights")
NEEDED_KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
USE_IN_LOG = re.compile(r"The trainer's experts (use|do not use) the tuned tiles (\w{12})")
# A config for each GEMM, by the number of tokens.
TileTable = dict[int, dict[str, dict[str, int]]]


@dataclass(frozen=True)
class TrainingTiles:
    layer: tuple[int, ...]  # Its experts, top-k, hidden size and intermediate size.
    evidence: dict[str, dict[str, Any]]  # By the GPU's architecture, as are the tables.
    tables: dict[str, TileTable]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        if not (document := read_document(folder / TILES_FILE, TILES_FORMAT)).exists:
            return None
        with document.parsing(fix="`amdllm tune` with the same run.dir writes it again") as content:
            layer = tuple(int(content["shape"][name]) for name in ("E", "topk", "K", "N"))
            evidence = content["architectures"]
            return cls(layer, evidence, {name: _table(entry["tokens"]) for name, entry in evidence.items()})

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.tables).encode()).hexdigest()[:12]

    def as_variable(self) -> dict[str, str]:
        return {TILES_VARIABLE: json.dumps({"digest": self.digest, "tables": self.tables}, separators=(",", ":"))}


def _table(choices: Mapping[str, Any]) -> TileTable:
    def config(given: Mapping[str, Any]) -> dict[str, int]:
        return {knob: int(given[knob]) for knob in (*NEEDED_KNOBS, *given)}

    return {int(tokens): {gemm: config(each[gemm]["config"]) for gemm in GEMMS} for tokens, each in choices.items()}


def delivered_tiles(architecture: str) -> TileTable:
    """In a worker, the tiles of the job's `tuning_run` for this GPU."""
    table = json.loads(os.environ.get(TILES_VARIABLE, "{}")).get("tables", {}).get(architecture, {})
    return {int(tokens): configs for tokens, configs in table.items()}


def report_use(is_used: bool) -> None:
    """In a worker, log the line from which `verify` knows whether the tiles are used."""
    if delivered := os.environ.get(TILES_VARIABLE):
        verb = "use" if is_used else "do not use"
        print(f"The trainer's experts {verb} the tuned tiles {json.loads(delivered)['digest']}.", flush=True)
