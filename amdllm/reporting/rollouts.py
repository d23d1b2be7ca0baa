"""A run's saved rollouts: read for `amdllm rollouts`, and sampled for the report."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.console import Console

from amdllm.core.problems import refusal, shortened
from amdllm.core.runs.rollouts import ROLLOUTS_FORMAT, rollout_files
from amdllm.reporting.blocks import Block, Note, RolloutBrowser, Section, for_each_run, format_number, format_value
from amdllm.reporting.record import Row, RunRecord
from amdllm.reporting.series import to_float

PLACED = ("step", "group", "row", "prompt", "response", "reward", "advantage")  # Any other field is shown in a list.
PAGE_CHARACTERS, PAGE_STEPS, PAGE_TEXT_CHARACTERS = 3_000_000, 50, 4000


def select_rollouts(run: RunRecord, step: int | None, worst: int | None) -> Iterator[Row]:
    files = rollout_files(run.path)
    if not files:
        fix = "name a run of `amdllm train` that has taken a step with saved_rollouts.groups above 0"
        raise refusal(f"{run.path} has no saved rollouts.", "RUN", fix=fix)
    if step is not None and step not in files:
        nearest = min(files, key=lambda other: abs(other - step))
        message = f"Step {step} has no saved rollouts. {len(files):,} steps from {min(files)} to {max(files)} have."
        raise refusal(message, "--step", fix=f"--step {nearest}")
    samples = (sample for number, path in files.items() if step in (None, number) for sample in _read(run, path))
    return iter(heapq.nsmallest(worst, samples, key=_reward)) if worst else samples


def print_rollouts(console: Console, run: RunRecord, samples: Iterator[Row]) -> None:
    for _, group in groupby(samples, key=lambda sample: (sample.get("step"), sample.get("group"), sample["prompt"])):
        first, *rest = group
        console.print(
            f"── step {first.get('step')}" + (f", row {first['row']}" if first.get("row") is not None else ""),
            style="bold",
        )
        console.print(run.redactor.model_text(first["prompt"].strip()), style="dim")
        for sample in (first, *rest):
            figures = (f"{name} {format_number(sample.get(name)) or 'none'}" for name in ("reward", "advantage"))
            console.print(f"\n{', '.join(figures)}; {_details(run, sample)}", style="cyan")
            console.print(run.redactor.model_text(sample["response"]))
        console.print()


def rollouts_section(runs: Sequence[RunRecord]) -> Section:
    with_files = {run: files for run in runs if (files := rollout_files(run.path))}
    parts = [(run, _blocks(run, files, PAGE_CHARACTERS // len(with_files))) for run, files in with_files.items()]
    return Section("Rollouts", for_each_run(parts, len(runs) == 1))


def _blocks(run: RunRecord, files: dict[int, Path], characters: int) -> list[Block]:
    """Whole groups from evenly spaced steps, within a share of the page."""
    steps, count = list(files), min(len(files), PAGE_STEPS)
    chosen = [steps[place * (len(steps) - 1) // max(count - 1, 1)] for place in range(count)]
    samples, is_whole = list[Row](), count == len(steps)
    for place, step in enumerate(reversed(chosen)):
        left = characters // (count - place)
        for _, saved in groupby(_read(run, files[step]), key=lambda sample: sample.get("group")):
            group = [_for_page(run, step, sample) for sample in saved]
            # A step's first group may exceed its share. Earlier steps then get less.
            if (size := len(str(group))) > (left if samples and samples[-1]["step"] == step else characters):
                is_whole = False
                break
            samples, left, characters = samples + group, left - size, characters - size
    shown = len({sample["step"] for sample in samples})
    note = f"These are {len(samples):,} samples, from {shown:,} of the {len(steps):,} steps that have saved ones."
    return (
        [Note(note + " `amdllm rollouts` prints the rest." * (not is_whole)), RolloutBrowser(samples)]
        if samples
        else []
    )


def _read(run: RunRecord, path: Path) -> Iterator[Row]:
    def is_sample(row: Row) -> bool:
        has_texts = all(isinstance(row.get(name), str) for name in ("prompt", "response"))
        return has_texts and row.get("file_format") == ROLLOUTS_FORMAT

    return run.lines(path, is_sample)


def _reward(sample: Row) -> float:
    return -math.inf if math.isnan(reward := to_float(sample.get("reward"))) else reward


def _details(run: RunRecord, sample: Row) -> str:
    others = {
        name: value
        for name, value in sample.items()
        if name not in (*PLACED, "file_format") and value not in (None, "")
    }
    texts = (
        f"{name} {format_number(value) if isinstance(value, float) else format_value(value)}"
        for name, value in others.items()
    )
    return run.redactor.model_text(", ".join(texts))


def _for_page(run: RunRecord, step: int, sample: Row) -> Row:
    texts = {name: run.redactor.model_text(sample[name]).strip() for name in ("prompt", "response")}
    texts["details"] = _details(run, sample)
    numbers = {name: to_float(sample.get(name)) for name in ("group", "row", "reward", "advantage")}
    return (
        {"step": step}
        | {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        | {name: shortened(text, PAGE_TEXT_CHARACTERS) for name, text in texts.items()}
    )
