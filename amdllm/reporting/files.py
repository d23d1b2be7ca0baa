"""Find the run folders to report on, and write a report without overwriting any other file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from amdllm.core.files import write_text
from amdllm.core.problems import reading_fault, refusal
from amdllm.core.runs.documents import RUN_FILE
from amdllm.core.runs.metrics import METRICS_FILE
from amdllm.core.runs.sweeps import SWEEP_FILE

REPORT = "report.html"
GENERATOR = "amdllm report"
RUN_MARKERS = (RUN_FILE, METRICS_FILE, "trials.jsonl")
MAX_DEPTH = 2  # Enough for a folder of sweeps.


def find_runs(folders: Iterable[Path]) -> dict[Path, str]:
    """Map each run folder to the shortest unique end of its path. A sweep comes after its own runs."""
    found: list[Path] = []
    for folder in folders:
        try:
            runs = runs_in(folder)
        except OSError as cause:
            message = f"{folder} cannot be read as a folder: {reading_fault(cause)}."
            raise refusal(message, "RUN", fix="name a run's folder, as in `amdllm report runs/my-run`") from None
        if not runs:
            message = f"{folder} is not a run folder, and holds none: there is no run.json."
            raise refusal(message, "RUN", fix="name the run.dir of a run, or a folder of such folders")
        found += (run.resolve() for run in runs)
    return {path: _shortest_name(path, set(found) - {path}) for path in found}


def check_target(target: Path) -> None:
    if os.path.lexists(target) and not is_replaceable(target):
        raise refusal(f"{target} is not a report, and would be overwritten.", "--out", fix="--out ANOTHER_FILE.html")


def is_replaceable(target: Path) -> bool:
    """Whether `target` is an earlier report or an empty file."""
    try:
        if not target.is_file():
            return False
        with target.open("rb") as file:
            head = file.read(512)
    except OSError:
        return False
    return not head or f'name="generator" content="{GENERATOR} '.encode() in head


def write_report(target: Path, html: str) -> None:
    check_target(target)
    try:
        write_text(target, html)
    except OSError as cause:
        message = f"{target} cannot be written: {reading_fault(cause)}."
        raise refusal(message, "--out", fix="--out A_FILE_ELSEWHERE.html") from None


def runs_in(folder: Path, depth: int = MAX_DEPTH) -> list[Path]:
    own = [folder] if any(os.path.lexists(folder / mark) for mark in RUN_MARKERS) else []
    if depth == 0 or (own and not (folder / SWEEP_FILE).exists()):
        return own
    inner = [path for path in folder.iterdir() if path.is_dir() and os.access(path, os.R_OK | os.X_OK)]
    visible = sorted((path for path in inner if not path.name.startswith(".")), key=_natural_sort_key)
    return [*(run for path in visible for run in runs_in(path, depth - 1)), *own]


def _natural_sort_key(path: Path) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path.name))]


def _shortest_name(path: Path, others: set[Path]) -> str:
    ends = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
    return str(Path(*next(end for end in ends if all(other.parts[-len(end) :] != end for other in others))))
