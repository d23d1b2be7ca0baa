"""The tuning of fused MoE: what was gained at each batch size, and how the search got there."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from amdllm.runs.report.blocks import Block, Chart, Line, Note, Section, Table, fixed, for_each_run
from amdllm.runs.report.record import Record, Row
from amdllm.runs.report.series import Series, number
from amdllm.runs.tuning import OUTCOME_WORDS
from amdllm.tuned.folder import EVIDENCE, EVIDENCE_FORMAT

TIMES = {"default": "baseline_us", "tuned": "us", "roofline": "floor_us"}
TIME_COLUMNS = ("Default µs", "Tuned µs", "Speed-up", "Noise", "Roofline µs")
BY_SIZE = "batch size, tokens"


@dataclass(frozen=True)
class Tuning:
    """Of one GPU and its software."""

    run: Record
    device: str
    speed_ups: Series
    progress: Series
    blocks: list[Block]


def read_tunings(run: Record) -> list[Tuning]:
    by_stack = defaultdict(list)
    for trial in run.lines(run.path / "trials.jsonl", is_trial):
        if not trial.get("kernel"):
            by_stack[trial["stack"]].append(trial)
    found = []
    with run.reading(EVIDENCE):
        if evidence := run.document(EVIDENCE):
            if evidence["format"] != EVIDENCE_FORMAT:
                raise ValueError
            for entry in evidence["files"]:
                found.append(_finished(run, entry, by_stack.get(entry["stack"], [])))
                by_stack.pop(entry["stack"], None)
    if not found or run.status != "finished":  # Else the other trials are stale.
        with run.reading("trials.jsonl"):
            found += (_unfinished(run, trials) for trials in by_stack.values())
    return found


def is_trial(row: Row) -> bool:
    has_time = row.get("us") is None or 0 < number(row["us"]) < math.inf
    return has_time and isinstance(row.get("stack"), str) and 0 < number(row.get("tokens")) < math.inf


def experts(tunings: Sequence[Tuning], is_alone: bool) -> Section:
    def overlay(title: str, series: Sequence[Series], x: str) -> Chart:
        labels = [f"recorded on {t.device}" if t.run.is_replay and t.device else t.device for t in tunings]
        lines = [Line.of_run(t.run, label, s) for t, label, s in zip(tunings, labels, series, strict=True)]
        return Chart(title, lines, "default time / tuned time", x, log_x=x == BY_SIZE)

    overlays: list[Block] = []
    if len({tuning.run for tuning in tunings}) > 1:
        overlays.append(overlay("Speed-up", [tuning.speed_ups for tuning in tunings], BY_SIZE))
        overlays.append(overlay("Best speed-up so far", [tuning.progress for tuning in tunings], "trials"))
    return Section("Experts", [*overlays, *for_each_run([(t.run, t.blocks) for t in tunings], is_alone)])


def headline(tunings: Sequence[Tuning]) -> dict[str, str]:
    gains = [float(gain) for tuning in tunings for gain in tuning.speed_ups.y if gain > 0]
    if not gains:
        return {}
    name = "Recorded speed-up" if tunings[0].run.is_replay else "Speed-up"
    return {f"{name}, mean": f"{geometric_mean(gains):.3f}x", f"{name}, best": f"{max(gains):.3f}x"}


def time_lines(rows: Sequence[tuple[int, Row]]) -> list[Line]:
    lines = [
        Line(label, Series.of((tokens, row.get(key)) for tokens, row in rows), place, dash=2 * (key == "floor_us"))
        for place, (label, key) in enumerate(TIMES.items())
    ]
    return [line for line in lines if len(line.series.x)]


def speed_up(row: Row) -> float:
    return number(row.get("baseline_us")) / (number(row.get("us")) or math.nan)


def time_cells(row: Row) -> list[str]:
    outcome = OUTCOME_WORDS.get(row["outcome"], str(row["outcome"]))
    default, tuned, roofline = (fixed(row.get(key), "{:,.1f}") for key in TIMES.values())
    gain = fixed(speed_up(row), "{:.3f}x") if outcome == "tuned" else outcome
    return [default, tuned, gain, fixed(row.get("noise"), "{:.1%}"), roofline]


def _finished(run: Record, evidence: Row, trials: Sequence[Row]) -> Tuning:
    sizes = [(int(size), row) for size, row in evidence["batch_sizes"].items() if row["outcome"] != "not searched"]
    device, is_recorded = str(evidence["device"]["name"]), run.is_replay or evidence["timed"] == "in a recording"
    source = f"recorded earlier on {device}" if is_recorded else f"measured on {device}"
    speed_ups = Series.of((tokens, speed_up(row)) for tokens, row in sizes)
    noise = Series.of((tokens, 1 + number(row["noise"])) for tokens, row in sizes)
    progress, search = _search(trials, {tokens: row["baseline_us"] for tokens, row in sizes}, "the default")
    versions = ", ".join(f"{name} {version}" for name in ("triton", "vllm") if (version := evidence["versions"][name]))
    said = [f"{evidence['file']}: times {source}{f' with {versions}' if versions else ''}."]
    said += [f"They are compared with {evidence['baseline']}.", _count(run, trials)]
    if not any(row["floor_us"] for _, row in sizes):
        said.append("The recording holds no roofline." if is_recorded else "No roofline was measured.")
    gain_lines = [Line("tuned", speed_ups, 1), Line("what noise could give", noise, 9, dash=2)]
    rows = [[f"{tokens:,}", *time_cells(row), f"{row['trials']:,}", _tile(row["config"])] for tokens, row in sizes]
    blocks: list[Block] = [
        Note(" ".join(said)),
        Chart("Time of the layer, µs", time_lines(sizes), source, BY_SIZE, log_x=True, log_y=True),
        Chart("Speed-up over the default", gain_lines, source, BY_SIZE, log_x=True),
        search,
        Table(["Tokens", *TIME_COLUMNS, "Trials", "Config"], rows, numeric=range(7)),
    ]
    return Tuning(run, device, speed_ups, progress, blocks)


def _unfinished(run: Record, trials: Sequence[Row]) -> Tuning:
    progress, search = _search(trials, {}, "the first timing")
    note = Note(f"The search has no verdict yet, so these gains are before re-timing. {_count(run, trials)}")
    return Tuning(run, "", Series.of([]), progress, [note, search])


def _search(trials: Sequence[Row], defaults_us: dict[int, float], against: str) -> tuple[Series, Chart]:
    """The best gain so far: its geometric mean over the sizes after each trial, and a chart of each size's."""
    sizes = sorted({trial["tokens"] for trial in trials})
    references, counts, overall = dict(defaults_us), Counter[int](), []
    log_gains, points = dict.fromkeys(sizes, 0.0), defaultdict(list)
    for done, trial in enumerate(trials, 1):
        tokens = trial["tokens"]
        counts[tokens] += 1
        if us := trial.get("us"):
            references[tokens] = references.get(tokens) or us
            log_gains[tokens] = max(log_gains[tokens], math.log(references[tokens]) - math.log(us))
        points[tokens].append((counts[tokens], math.exp(log_gains[tokens])))
        overall.append((done, math.exp(sum(log_gains.values()) / len(sizes))))
    lines = [Line.nth(place, f"{tokens:,}", Series.of(points[tokens])) for place, tokens in enumerate(sizes)]
    caption = f"over {against}, before re-timing, by batch size"
    return Series.of(overall), Chart("Best speed-up so far", lines, caption, "trials at a batch size")


def _count(run: Record, trials: Sequence[Row]) -> str:
    failures = Counter(run.censor.text(str(trial["failure"])) for trial in trials if trial.get("failure"))
    return f"{len(trials):,} trials{''.join(f', {count:,} {kind}' for kind, count in failures.items())}."


def _tile(config: Row) -> str:
    return " ".join(f"{name.replace('_SIZE', '')}={value}" for name, value in sorted(config.items()))
