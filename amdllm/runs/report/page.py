"""The contents as HTML that holds its own style, script and data."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from amdllm import __version__
from amdllm.runs.report.blocks import COLOURS, Block, Chart, Fold, figure
from amdllm.runs.report.contents import FORMAT, Contents
from amdllm.runs.report.places import GENERATOR
from amdllm.runs.report.record import Record
from amdllm.runs.report.series import Series

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("scales.js", "chart.js", "pointer.js", "page.js")
POINTS_IN_A_PAGE = 180_000  # At most 20 bytes each.
FEWEST_POINTS, MOST_POINTS = 60, 2000  # Of one series.

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {
    "figure": figure,
    "colour": lambda index: f"c{index % COLOURS}",
    "kind": lambda block: type(block).__name__,
}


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
        # The browser itself then refuses any other script and every request, should text ever become markup.
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        data=Markup(json.dumps(_data(charts), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
    )


def _overviews(contents: Contents) -> Iterator[tuple[list[str], list[Record]]]:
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
    """A series is stored once, however many charts show it."""
    numbers = {s: n for n, s in enumerate(dict.fromkeys(line.series for chart in charts for line in chart.lines))}
    most = _points_for_each([len(series.x) for series in numbers])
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
    return {"series": [_stored(series, most) for series in numbers], "charts": described}


def _points_for_each(lengths: list[int]) -> int:
    """What the short series leave of the page's points goes to the long ones."""
    most = MOST_POINTS
    while most > FEWEST_POINTS and sum(min(length, most) for length in lengths) > POINTS_IN_A_PAGE:
        most = most * 9 // 10
    return most


def _stored(series: Series, most: int) -> dict[str, Any]:
    trend = series.trend(most // 4)
    return series.thinned(most).as_json() | ({"trend": trend.as_json()} if trend else {})


def _read(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
