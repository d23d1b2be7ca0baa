"""What the report of some runs says, as a page and for programs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from amdllm.runs.report import curves, experts, settings
from amdllm.runs.report.ab import ab
from amdllm.runs.report.answers import answers
from amdllm.runs.report.blocks import Block, Section, fixed, for_each_run, shortened
from amdllm.runs.report.gemms import gemms
from amdllm.runs.report.notices import alerts
from amdllm.runs.report.record import Record
from amdllm.runs.report.series import Series
from amdllm.runs.report.sweeps import rankings

FORMAT = 1


@dataclass(frozen=True)
class Contents:
    runs: list[Record]
    headlines: dict[Record, dict[str, str]]
    alerts: list[Block]
    sections: list[Section]

    @classmethod
    def of(cls, names: Mapping[Path, str]) -> Self:
        records = [Record(path, name) for path, name in names.items()]
        sweeps = [record for record in records if record.kind == "sweep"]
        runs = [record for record in records if record not in sweeps] or sweeps
        for index, run in enumerate(runs):
            run.index = index
        is_alone, tunings = len(runs) == 1, {run: experts.read_tunings(run) for run in runs}
        headlines = {run: _identity(run) | curves.headline(run) | experts.headline(tunings[run]) for run in runs}
        sections = [rankings(sweeps), settings.compared(runs), curves.learning(runs), curves.speed(runs), answers(runs)]
        sections.append(experts.experts([tuning for run in runs for tuning in tunings[run]], is_alone))
        for title, describe in {"Dense GEMMs": gemms, "A/B": ab}.items():
            parts = []
            for run in runs:
                headline, blocks = describe(run)
                headlines[run] |= headline
                parts.append((run, blocks))
            sections.append(Section(title, for_each_run(parts, is_alone)))
        sections += [settings.setup(runs), curves.every_metric(runs)]
        filled = {run: {name: text for name, text in headline.items() if text} for run, headline in headlines.items()}
        return cls(runs, filled, alerts(runs), [section for section in sections if section.blocks])

    def as_json(self) -> dict[str, Any]:
        runs = [
            {
                "name": run.name,
                "run_dir": run.place,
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
        return {"format": FORMAT, "runs": runs, "differences": settings.differences(self.runs)}


def _identity(run: Record) -> dict[str, str]:
    unit = {"tune": "Trials", "ab": "Engine starts", "sweep": "Runs"}.get(run.kind, "Steps")
    return {
        "Kind": run.kind,
        "Recording" if run.is_replay else "Model": shortened(str(run.state.get("model") or ""), 200),
        "On": settings.hardware(run),
        unit: "" if run.kind == "serve" else f"{run.step:,}{fixed(run.state.get('total_steps'), ' of {:,}')}",
    }


def _extremes(series: Series) -> dict[str, float | None]:
    values = series.finite.tolist()
    ends = (values[0], values[-1], min(values), max(values)) if values else (None,) * 4
    return dict(zip(("first", "last", "min", "max"), ends, strict=True)) | {"not_finite": len(series.y) - len(values)}
