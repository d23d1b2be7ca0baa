"""The blocks of a report, and formats for their values. Every string is plain text, which the template escapes."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from amdllm.reporting.record import RunRecord
from amdllm.reporting.series import Series, to_float

COLOURS = 10  # As many as the style sheet has.


@dataclass(frozen=True)
class Line:
    label: str
    series: Series
    colour: int = 0
    dash: int = 0
    run: RunRecord | None = None  # Set where runs are overlaid, and the colour is the run's.

    @classmethod
    def of_run(cls, run: RunRecord, label: str, series: Series, dash: int = 0) -> "Line":
        return cls(label, series, run.index, dash, run)

    @classmethod
    def nth(cls, place: int, label: str, series: Series) -> "Line":
        return cls(label, series, place, place // COLOURS)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    caption: str = ""
    x: str = "step"
    log_x: bool = False
    log_y: bool = False
    span: tuple[int, int] | None = None  # The range of the x axis. By default it is that of the lines.
    is_main: bool = False  # Its lines are the last to be thinned.


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # The indices of the right-aligned columns.
    is_searchable: bool = False


@dataclass(frozen=True)
class Note:
    text: str
    tone: Literal["plain", "info", "warning", "error"] = "plain"
    lead: str = ""
    runs: tuple[RunRecord, ...] = ()


@dataclass(frozen=True)
class Bars:
    """A stacked bar for each run, on one scale."""

    title: str
    parts: Sequence[str]
    rows: Sequence[tuple[RunRecord, Sequence[float]]]


@dataclass(frozen=True)
class Response:
    text: str
    score: float


@dataclass(frozen=True)
class PromptCard:
    """A validation prompt with its responses at different steps."""

    prompt: str
    ground_truth: str | None
    responses: dict[int, Response]  # By step.


@dataclass(frozen=True)
class RolloutBrowser:
    samples: Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Fold:
    """A collapsible group of blocks."""

    title: str
    blocks: Sequence["Block"]
    is_open: bool = False
    run: RunRecord | None = None


Block = Chart | Table | Note | Bars | PromptCard | RolloutBrowser | Fold


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    is_searchable: bool = False


def for_each_run(parts: Sequence[tuple[RunRecord, Sequence[Block]]], is_alone: bool, opened: int = 1) -> list[Block]:
    """Put each run's blocks in a fold, of which the first `opened` are open. A single run needs no fold."""
    if is_alone:
        return [block for _, blocks in parts for block in blocks]
    filled = [(run, blocks) for run, blocks in parts if blocks]
    return [Fold(run.name, blocks, place < opened, run) for place, (run, blocks) in enumerate(filled)]


def format_number(value: Any) -> str:
    """Format a number with three significant digits, or without its fraction if it is large."""
    if not math.isfinite(value := to_float(value)):
        return ""
    return f"{value:,.0f}" if 999 <= abs(value) < 1e12 else f"{value:.3g}"


def format_if_finite(value: Any, pattern: str) -> str:
    return pattern.format(value) if math.isfinite(to_float(value)) else ""


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if 60 <= seconds < 1e9 else f"{format_number(seconds)} s"


def format_value(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
