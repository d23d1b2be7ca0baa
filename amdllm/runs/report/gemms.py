"""The tuning of dense GEMMs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from amdllm.runs.report.blocks import Block, Chart, Line, Note, Table, fixed, shortened
from amdllm.runs.report.experts import BY_SIZE, TIME_COLUMNS, is_trial, time_cells, time_lines
from amdllm.runs.report.record import Record, Row
from amdllm.runs.report.series import Series
from amdllm.tuned.gemm.ranking import PEAKS, estimated_us
from amdllm.tuned.gemm.shape import GemmShape
from amdllm.tuned.gemm.table import EVIDENCE, EVIDENCE_FORMAT, GEMMS

MOST_LAYERS, MOST_ROWS = 8, 1000
Shapes = dict[GemmShape, Row]


def gemms(run: Record) -> tuple[dict[str, str], list[Block]]:
    """The headline and the blocks. The journal stands in for the shapes that no table has been written for."""
    trials = [trial for trial in run.lines(run.path / "trials.jsonl", is_trial) if trial.get("kernel") == "gemm"]
    journal: Shapes = {}
    with run.reading("trials.jsonl"):
        journal |= ((GemmShape(**trial["shape"]), _unjudged(trial)) for trial in map(run.censor.data, trials))
    with run.reading(f"{GEMMS}/{EVIDENCE}"):
        if evidence := run.document(f"{GEMMS}/{EVIDENCE}"):
            if evidence["format"] != EVIDENCE_FORMAT:
                raise ValueError
            judged = {GemmShape(**entry["shape"]): entry for entry in evidence["shapes"]}
            source = "{file}: times measured on {device_name}, through {library}.".format(
                **evidence["stack"], **evidence
            )
            return _described(run, judged if run.status == "finished" else journal | judged, list(journal), source)
    with run.reading("trials.jsonl"):
        if journal:
            return _described(run, journal, list(journal), "No table has been written yet.")
    return {}, []


def _unjudged(trial: Row) -> Row:
    if "failure" in trial:
        return {"outcome": "failed", "failure": {"kind": trial["failure"], "detail": trial["detail"]}}
    times = {"baseline_us": median(trial["rounds"]["baseline"]), "us": trial["us"]} if "rounds" in trial else {}
    return {"outcome": "not judged", **times}


def _described(
    run: Record, shapes: Shapes, order: Sequence[GemmShape], source: str
) -> tuple[dict[str, str], list[Block]]:
    platform = run.environment.get("platform")
    outcomes = Counter(entry["outcome"] for entry in shapes.values())
    said = [source, f"Shapes: {', '.join(f'{count:,} {outcome}' for outcome, count in outcomes.items())}."]
    if platform in PEAKS:
        shapes = {shape: entry | {"floor_us": estimated_us(shape, platform)} for shape, entry in shapes.items()}
        said.append(f"The roofline is an estimate, from the peak rates of an {platform}.")
    rows = [
        [f"{shape.tokens:,}", _layer(shape), fixed(entry.get("calls"), "{:,}"), *time_cells(entry), _failure(entry)]
        for shape, entry in list(shapes.items())[:MOST_ROWS]
    ]
    if len(shapes) > MOST_ROWS:
        said.append(f"The table has the first {MOST_ROWS:,}.")
    blocks: list[Block] = [Note(" ".join(said)), *_layer_charts(shapes)]
    headline = {}
    if called := {shape: entry for shape, entry in shapes.items() if entry.get("us") and entry.get("calls")}:
        total_us = sum(entry["calls"] * entry["baseline_us"] for entry in called.values())
        saved_us = {shape: e["calls"] * (e["baseline_us"] - e["us"]) for shape, e in called.items()}
        gains = [total_us / (total_us - saved) for saved in accumulate(saved_us.get(shape, 0) for shape in order)]
        line = Line("speed-up", Series.of(enumerate([1, *gains])), 1)
        blocks.append(Chart("Speed-up so far", [line], "of all these shapes, weighted by their calls", "shapes tuned"))
        headline["GEMM speed-up, by calls"] = f"{total_us / (total_us - sum(saved_us.values())):.3f}x"
    table = Table(["Tokens", "Layer", "Calls", *TIME_COLUMNS, "Failure"], rows, numeric=(0, *range(2, 8)))
    return headline, [*blocks, table]


def _layer_charts(shapes: Shapes) -> list[Chart]:
    layers = defaultdict(list)
    for shape, entry in shapes.items():
        if entry.get("us"):
            layers[_layer(shape)].append((shape.tokens, entry))
    costliest = sorted(layers, key=lambda name: -sum((e.get("calls") or 1) * e["us"] for _, e in layers[name]))
    return [
        Chart("Time of a call, µs", time_lines(layers[name]), name, BY_SIZE, log_x=True, log_y=True)
        for name in costliest[:MOST_LAYERS]
    ]


def _layer(shape: GemmShape) -> str:
    return str(shape).partition(" ")[2]


def _failure(entry: Row) -> str:
    return shortened("{kind}: {detail}".format(**entry["failure"]), 300) if "failure" in entry else ""
