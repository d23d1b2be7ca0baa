"""What is printed before a sweep and after it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from amdllm.problems import has_error
from amdllm.runs.summary import print_lines
from amdllm.runs.sweep import FORMAT, Ranking
from amdllm.sweeping.planning import PlannedPoint, SweepPlan
from amdllm.sweeping.ranking import unranked


def print_sweep_plan(console: Console, plan: SweepPlan) -> None:
    finished, keys = sum(point.is_finished for point in plan.points), list(plan.points[0].entry.values)
    skipped = f", of which {finished} finished earlier" if finished else ""
    print_lines(console, {"sweep": f"{len(plan.points)} x {plan.verb.name}{skipped}", "folder": plan.config.run.dir})
    table = _table(*_headings(keys), "plan", "folder")
    for point in plan.points:
        table.add_row(*point.entry.values.values(), _verdict(point), point.entry.folder)
    console.print(table, soft_wrap=False)
    print_lines(console, {}, plan.problems)


def plan_as_json(plan: SweepPlan) -> dict[str, Any]:
    def described(point: PlannedPoint) -> dict[str, Any]:
        found = (point.plan.as_json() if point.plan else {}) | {"problems": list(map(asdict, point.problems))}
        return {"values": point.entry.values, "run_dir": str(point.path), "finished": point.is_finished} | found

    points = list(map(described, plan.points))
    return {"problems": list(map(asdict, plan.problems)), "run_dir": plan.config.run.dir, "points": points}


def print_ranking(console: Console, folder: Path, ranking: Ranking) -> None:
    console.print(f"\nranked by {ranking.metric}, {'highest' if ranking.direction == 'max' else 'lowest'} first")
    table = _table("rank", "value", *_headings(list(ranking.points[0].values)), "step", "status", "folder")
    for entry in ranking.points:
        value = "" if entry.value is None else f"{entry.value:.4g}"
        table.add_row(str(entry.rank or ""), value, *entry.values.values(), str(entry.step), entry.status, entry.folder)
    console.print(table, soft_wrap=False)
    for entry in ranking.points:
        if entry.status == "failed":
            console.print(f"failed: {entry.folder}: {entry.error}", style="red")
    if why := unranked(folder, ranking):
        console.print(f"notice: {why}", style="yellow")
    if ranking.points[0].rank:
        print_lines(console, {"best": str(folder / ranking.points[0].folder)})


def result_of(status: str, folder: Path, ranking: Ranking) -> dict[str, Any]:
    points = [asdict(entry) | {"run_dir": str(folder / entry.folder)} for entry in ranking.points]
    return {"format": FORMAT, "status": status, "run_dir": str(folder)} | asdict(ranking) | {"points": points}


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)


def _headings(keys: list[str]) -> list[str]:
    """Each key's last part, where that tells it from the others."""
    names = [key.rpartition(".")[2] for key in keys]
    return [name if names.count(name) == 1 else key for key, name in zip(keys, names, strict=True)]


def _verdict(point: PlannedPoint) -> str:
    if has_error(point.problems):
        return "refused"
    return "finished" if point.is_finished else "warnings" if point.problems else "ready"
