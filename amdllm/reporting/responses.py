"""The report's section on responses: the same validation prompts, early and late in a run."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from amdllm.core.problems import shortened
from amdllm.reporting.blocks import Block, Note, PromptCard, Response, Section, for_each_run, format_value
from amdllm.reporting.record import Row, RunRecord
from amdllm.reporting.series import to_float

MAX_PROMPTS = 6
MAX_CHARACTERS = 30_000_000  # Read from one validation, which bounds the time that long reasoning costs.
HOW_TO_GET_THEM = (
    "Responses come from validations. To get them early and late, train with data.val_files=FILE "
    "trainer.val_before_train=true trainer.test_freq=STEPS."
)


@dataclass
class PromptResult:
    """One prompt in one validation: its first row, and the scores of all its responses."""

    first: Row
    scores: list[float] = field(default_factory=list)

    @property
    def score(self) -> float:
        return sum(self.scores) / len(self.scores)


def responses_section(runs: Sequence[RunRecord]) -> Section:
    parts = [(run, _blocks(run)) for run in runs if run.kind == "train" or _dumps(run)]
    return Section("Responses", for_each_run(parts, len(runs) == 1))


def _blocks(run: RunRecord) -> list[Block]:
    dumps = _dumps(run)
    early = next(((step, results) for step, path in dumps if (results := _read(run, path))), None)
    if early is None:
        return [Note(f"This run holds no responses. {HOW_TO_GET_THEM}")]
    first, before = early
    for last, path in reversed([dump for dump in dumps if dump[0] > first]):  # A kill may have emptied the newest.
        after = _read(run, path)
        if changes := {prompt: after[prompt].score - before[prompt].score for prompt in before if prompt in after}:
            ranked = sorted(changes, key=lambda prompt: 0 if math.isnan(changes[prompt]) else -changes[prompt])
            better, worse = (sum(sign * change > 0 for change in changes.values()) for sign in (1, -1))
            summary = (
                f"From step {first:,} to {last:,}, {better:,} of {len(changes):,} validation prompts scored higher and "
                f"{worse:,} lower. These are spread evenly from the largest gain to the smallest."
            )
            return [Note(summary), *(_card(run, {first: before[p], last: after[p]}) for p in _evenly_spaced(ranked))]
    note = Note(f"Only the validation of step {first:,} can be shown. {HOW_TO_GET_THEM}")
    return [note, *(_card(run, {first: before[prompt]}) for prompt in _evenly_spaced(list(before)))]


def _dumps(run: RunRecord) -> list[tuple[int, Path]]:
    """The validation files by step. The run's own folder is tried before the configured one, as it may have moved."""
    elsewhere = run.config.get("trainer.validation_data_dir")
    is_elsewhere = isinstance(elsewhere, str) and elsewhere != f"{run.config.get('run.dir')}/validation"
    for folder in (run.path / "validation", *([Path(str(elsewhere))] if is_elsewhere else [])):
        with run.reading(folder.name):
            paths = [path for path in folder.glob("*.jsonl") if re.fullmatch("[0-9]+", path.stem)]
            if paths:
                return sorted((int(path.stem), path) for path in paths)
    return []


def _read(run: RunRecord, dump: Path) -> dict[str, PromptResult]:
    results: dict[str, PromptResult] = {}
    characters = 0
    for row in run.lines(dump, lambda row: isinstance(row.get("input"), str) and isinstance(row.get("output"), str)):
        results.setdefault(row["input"], PromptResult(row)).scores.append(to_float(row.get("score")))
        if (characters := characters + len(row["input"]) + len(row["output"])) > MAX_CHARACTERS:
            break
    return dict(sorted(results.items()))  # verl orders the rows by random ids.


def _evenly_spaced(prompts: list[str]) -> list[str]:
    count = min(MAX_PROMPTS, len(prompts))
    return [prompts[place * (len(prompts) - 1) // max(count - 1, 1)] for place in range(count)]


def _card(run: RunRecord, by_step: dict[int, PromptResult]) -> PromptCard:
    def text(value: str) -> str:
        return shortened(run.redactor.model_text(value))

    rows = {step: results.first for step, results in by_step.items()}
    row = next(iter(rows.values()))
    ground_truth = None if row.get("gts") in (None, "") else text(format_value(row["gts"]))
    shown = {step: Response(text(row["output"]), to_float(row.get("score"))) for step, row in rows.items()}
    return PromptCard(text(row["input"]).strip(), ground_truth, shown)
