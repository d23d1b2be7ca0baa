"""The ranking that a sweep has made of its runs."""

from collections.abc import Sequence

from amdllm.runs.report.blocks import Block, Note, Section, Table, fixed, shortened
from amdllm.runs.report.places import RANKING
from amdllm.runs.report.record import Record


def rankings(sweeps: Sequence[Record]) -> Section:
    return Section("Ranking", [block for sweep in sweeps for block in _ranking(sweep)])


def _ranking(sweep: Record) -> list[Block]:
    blocks: list[Block] = []
    with sweep.reading(RANKING):
        if ranking := sweep.document(RANKING):
            keys, order = list(ranking["points"][0]["values"]), "highest" if ranking["direction"] == "max" else "lowest"
            rows = [
                [
                    fixed(point["rank"], "{:,}"),
                    fixed(point["value"], "{:.4g}"),
                    *(shortened(str(point["values"][key])) for key in keys),
                    *(shortened(str(point[field] or "")) for field in ("folder", "status", "error")),
                ]
                for point in ranking["points"]
            ]
            blocks.append(Note(f"{sweep.name} ({sweep.status}), ranked by {ranking['metric']}, {order} first."))
            blocks.append(Table(["Rank", "Value", *keys, "Run", "Status", "Error"], rows, numeric=(0, 1)))
    return [*blocks, *(Note(text, "warning", "Damaged") for text in sweep.damage)]
