"""The list of runs that `amdllm runs` prints."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from amdllm.core.problems import reading_fault, refusal
from amdllm.core.runs.metrics import REWARD, averaging_window
from amdllm.reporting.blocks import format_if_finite, format_number
from amdllm.reporting.files import runs_in
from amdllm.reporting.record import RunRecord

# A run's score is the first of these that it has. A training metric is noisy, and so is averaged.
VALIDATED = {"val-core/*/mean@*": "validation", "val/accuracy": "held-out accuracy", "val/loss": "held-out loss"}
TRAINED = {REWARD: "reward", "train/accuracy": "training accuracy", "train/loss": "training loss"}


def list_runs(folder: Path) -> list[dict[str, Any]]:
    """The runs in a folder, the most recently updated last."""
    try:
        runs = [RunRecord(path.absolute(), str(path)) for path in runs_in(folder)]
    except OSError as cause:
        message = f"{folder} cannot be read as a folder: {reading_fault(cause)}."
        raise refusal(message, "FOLDER", fix="name the folder that holds your runs") from None
    return [_entry(run) for run in sorted(runs, key=lambda run: str(run.state.get("updated")))]


def print_runs(console: Console, entries: Sequence[dict[str, Any]]) -> None:
    table = Table(
        Column("run", overflow="fold"),
        "kind",
        "status",
        Column("step", justify="right"),
        "score",
        box=None,
        pad_edge=False,
    )
    for entry in entries:
        step = f"{entry['step']:,}{format_if_finite(entry['total_steps'], '/{:,}')}"
        score = f"{format_number(entry['score'])} ({entry['score_of']})" if entry["score_of"] else ""
        table.add_row(entry["name"], entry["kind"], entry["status"], step, score)
    console.print(table if entries else "There are no runs.", soft_wrap=False)


def _entry(run: RunRecord) -> dict[str, Any]:
    score, score_of = _score(run)
    entry = {"name": run.name, "run_dir": run.location, "kind": run.kind, "status": run.status, "step": run.step}
    entry |= {name: run.state.get(name) for name in ("total_steps", "model", "updated")}
    return entry | {"score": score, "score_of": score_of}


def _score(run: RunRecord) -> tuple[float | None, str | None]:
    for pattern, label in VALIDATED.items():
        found = [series for name, series in run.metrics.items() if fnmatchcase(name, pattern) and series.x[-1] > 0]
        last_step = max((series.x[-1] for series in found), default=0)
        if (last := [series.y[-1] for series in found if series.x[-1] == last_step]) and math.isfinite(sum(last)):
            return fmean(last), f"{label} at step {last_step:,.0f}"
    for name, label in TRAINED.items():
        if name in run.metrics and len(values := run.metrics[name].finite):
            window = averaging_window(len(values))
            return fmean(values[-window:]), f"{label} over the last {window:,} of {len(values):,} steps"
    return None, None
