"""Assemble the report of one or more runs, as JSON or as one self-contained HTML page."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import jinja2
from markupsafe import Markup

from amdllm import __version__
from amdllm.reporting.blocks import (
    COLOURS,
    Block,
    Chart,
    Fold,
    Section,
    for_each_run,
    format_if_finite,
    format_number,
    shortened,
)
from amdllm.reporting.files import GENERATOR
from amdllm.reporting.overview import alerts, differences, differences_section, hardware, ranking_section, setup_section
from amdllm.reporting.record import RunRecord
from amdllm.reporting.responses import responses_section
from amdllm.reporting.series import Series
from amdllm.reporting.training import all_metrics_section, learning_section, speed_section, training_headline
from amdllm.reporting.tuning import (
    describe_ab,
    describe_gemms,
    describe_training_kernels,
    experts_headline,
    experts_section,
    read_tunings,
)

FORMAT = 1
ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("scales.js", "chart.js", "pointer.js", "page.js")
MAX_PAGE_POINTS = 180_000  # Up to 20 bytes each.
MIN_POINTS, MAX_POINTS = 60, 2000  # For each series.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {
    "number": format_number,
    "colour": lambda index: f"c{index % COLOURS}",
    "kind": lambda block: type(block).__name__,
}


@dataclass(frozen=True)
class Contents:
    runs: list[RunRecord]
    headlines: dict[RunRecord, dict[str, str]]
    alerts: list[Block]
    sections: list[Section]

    @classmethod
    def of(cls, names: Mapping[Path, str]) -> Self:
        records = [RunRecord(path, name) for path, name in names.items()]
        sweeps = [record for record in records if record.kind == "sweep"]
        runs = [record for record in records if record not in sweeps] or sweeps
        for index, run in enumerate(runs):
            run.index = index
        is_alone, tunings = len(runs) == 1, {run: read_tunings(run) for run in runs}
        headlines = {run: _identity(run) | training_headline(run) | experts_headline(tunings[run]) for run in runs}
        sections = [ranking_section(sweeps), differences_section(runs)]
        sections += [learning_section(runs), speed_section(runs), responses_section(runs)]
        sections.append(experts_section([tuning for run in runs for tuning in tunings[run]], is_alone))
        others = {"Training kernels": describe_training_kernels, "Dense GEMMs": describe_gemms, "A/B": describe_ab}
        for title, describe in others.items():
            parts = []
            for run in runs:
                headline, blocks = describe(run)
                headlines[run] |= headline
                parts.append((run, blocks))
            sections.append(Section(title, for_each_run(parts, is_alone)))
        sections += [setup_section(runs), all_metrics_section(runs)]
        filled = {run: {name: text for name, text in headline.items() if text} for run, headline in headlines.items()}
        return cls(runs, filled, alerts(runs), [section for section in sections if section.blocks])

    def as_json(self) -> dict[str, Any]:
        runs = [
            {
                "name": run.name,
                "run_dir": run.location,
                "kind": run.kind,
                "status": run.status,
                "step": run.step,
                "error": str(run.state["error"]) if run.state.get("error") else None,
                "replay": run.is_replay,
                "damage": run.damage,
                "headline": self.headlines[run],
                "metrics": {name: _extremes(series) for name, series in run.metrics.items()},
            }
            for run in self.runs
        ]
        return {"format": FORMAT, "runs": runs, "differences": differences(self.runs)}


def render(contents: Contents) -> str:
    charts = list(_charts_in(block for section in contents.sections for block in section.blocks))
    style, script = _read("page.css"), "\n".join(['"use strict";', *map(_read, SCRIPTS)])
    numbers = {id(chart): number for number, chart in enumerate(charts)}
    return _TEMPLATES.get_template("page.html.j2").render(
        **vars(contents),
        is_alone=len(contents.runs) == 1,
        overviews=_overviews(contents),
        number_of=lambda chart: numbers[id(chart)],
        generator=f"{GENERATOR} {FORMAT}",
        version=__version__,
        now=datetime.now(UTC),
        # If text ever became markup, the browser would still refuse any other script and every request.
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        data=Markup(json.dumps(_data(charts), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
    )


def _identity(run: RunRecord) -> dict[str, str]:
    unit = {"tune": "Trials", "ab": "Engine starts", "sweep": "Runs"}.get(run.kind, "Steps")
    of_total = format_if_finite(run.state.get("total_steps"), " of {:,}")
    return {
        "Kind": run.kind,
        "Recording" if run.is_replay else "Model": shortened(str(run.state.get("model") or ""), 200),
        "On": hardware(run),
        unit: "" if run.kind == "serve" else f"{run.step:,}{of_total}",
    }


def _extremes(series: Series) -> dict[str, float | None]:
    values = series.finite.tolist()
    ends = (values[0], values[-1], min(values), max(values)) if values else (None,) * 4
    return dict(zip(("first", "last", "min", "max"), ends, strict=True)) | {"not_finite": len(series.y) - len(values)}


def _overviews(contents: Contents) -> Iterator[tuple[list[str], list[RunRecord]]]:
    """For each kind of run, the columns of its table and the runs."""
    for kind in dict.fromkeys(run.kind for run in contents.runs):
        peers = [run for run in contents.runs if run.kind == kind]
        yield list(dict.fromkeys(name for run in peers for name in contents.headlines[run])), peers


def _charts_in(blocks: Iterable[Block]) -> Iterator[Chart]:
    for block in blocks:
        if isinstance(block, Fold):
            yield from _charts_in(block.blocks)
        elif isinstance(block, Chart):
            yield block


def _data(charts: list[Chart]) -> dict[str, Any]:
    """The data that the page's script draws. A series is stored once, however many charts show it."""
    numbers = {s: n for n, s in enumerate(dict.fromkeys(line.series for chart in charts for line in chart.lines))}
    max_points = _points_per_series([len(series.x) for series in numbers])
    described = [
        {
            "x": chart.x,
            "span": chart.span,
            "logX": chart.log_x,
            "logY": chart.log_y,
            "lines": [
                {
                    "label": line.label,
                    "series": numbers[line.series],
                    "colour": line.colour % COLOURS,
                    "dash": line.dash,
                    "run": line.run.index if line.run else None,
                }
                for line in chart.lines
            ],
        }
        for chart in charts
    ]
    return {"series": [_stored(series, max_points) for series in numbers], "charts": described}


def _points_per_series(lengths: list[int]) -> int:
    """The largest limit on a series' points with which all series fit the page's budget."""
    max_points = MAX_POINTS
    while max_points > MIN_POINTS and sum(min(length, max_points) for length in lengths) > MAX_PAGE_POINTS:
        max_points = max_points * 9 // 10
    return max_points


def _stored(series: Series, max_points: int) -> dict[str, Any]:
    trend = series.trend(max_points // 4)
    return series.downsampled(max_points).as_json() | ({"trend": trend.as_json()} if trend else {})


def _read(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
