"""The report's sections on training metrics: learning curves, speed, and a chart of every metric."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from amdllm.core.runs.metrics import REWARD, averaging_window
from amdllm.reporting.blocks import Bars, Block, Chart, Fold, Line, Section, format_duration, format_number
from amdllm.reporting.record import RunRecord
from amdllm.reporting.series import Series

STEP_TIME, THROUGHPUT = "timing_s/step", "perf/throughput"
VALIDATION = re.compile(r"val-core/(.+/mean@\d+)")
REWARD_PART = re.compile(r"reward/(.+)/mean")
MAX_CHARTS_PER_PATTERN = 8
Panels = Mapping[str, Mapping[str, str] | re.Pattern[str]]  # A pattern gives a chart for each metric that matches.
LEARNING: Panels = {
    "Reward": {REWARD: "mean"},
    "Validation": VALIDATION,
    "Reward part": REWARD_PART,
    "KL from the reference": {"actor/kl_loss": "in the loss", "actor/reward_kl_penalty": "in the reward"},
    "KL to the teacher": {"actor/distillation/loss": "per token"},
    "Entropy": {"actor/entropy": "mean", "actor/entropy_loss": "in the loss"},
    "Response length, tokens": {"response_length/mean": "mean", "response_length/max": "longest"},
    "Prompt length, tokens": {"prompt_length/mean": "mean", "prompt_length/max": "longest"},
    "Share of truncated responses": {"response_length/clip_ratio": "share"},
    "KL of an update": {"actor/ppo_kl": "mean"},
    "KL between rollout and trainer": {"rollout_corr/kl": "mean"},
    "Policy loss": {"actor/pg_loss": "mean"},
    "Value loss": {"critic/vf_loss": "mean"},
    "Loss": {"train/loss": "training", "val/loss": "held out"},
    "Accuracy": {"train/accuracy": "training", "val/accuracy": "held out", "val/length_baseline": "length baseline"},
    "Gradient norm": {"actor/grad_norm": "policy", "critic/grad_norm": "critic", "train/grad_norm": "model"},
    "Learning rate": {"actor/lr": "policy", "critic/lr": "critic", "train/lr": "model"},
}
SPEED: Panels = {
    "Time of a step, seconds": {STEP_TIME: "step"},
    "Tokens a second on each rank": {THROUGHPUT: "throughput"},
    "Peak memory of a rank, GiB": {"actor/perf/max_memory_allocated_gb": "allocated"},
}
PHASES = {
    "gen": "generation", "reward": "reward", "old_log_prob": "old log-probs", "ref": "reference", "values": "values",
    "update_critic": "critic update", "update_actor": "policy update", "update_weights": "weight sync",
    "save_checkpoint": "checkpoint",
}  # fmt: skip


def learning_section(runs: Sequence[RunRecord]) -> Section:
    return Section("Learning", [replace(chart, is_main=True) for chart in _charts(runs, LEARNING)])


def speed_section(runs: Sequence[RunRecord]) -> Section:
    charts = _charts(runs, SPEED)  # A CPU reports no memory.
    blocks: list[Block] = [chart for chart in charts if any(line.series.y.any() for line in chart.lines)]
    if timed := {run: seconds for run in runs if (seconds := _seconds_by_phase(run))}:
        parts = [part for part in (*PHASES.values(), "validation", "other") if any(part in s for s in timed.values())]
        rows = [(run, [seconds.get(part, 0.0) for part in parts]) for run, seconds in timed.items()]
        blocks.insert(0, Bars("Time by phase, mean seconds a step", parts, rows))
        if len(runs) == 1:
            phases = {f"timing_s/{name}": label for name, label in PHASES.items() if label in parts}
            lines = [Line(label, runs[0].metrics[name], parts.index(label)) for name, label in phases.items()]
            blocks.insert(2, Chart("Time of each phase, seconds", lines, "timing_s/*", span=(0, runs[0].step)))
    return Section("Speed", blocks)


def all_metrics_section(runs: Sequence[RunRecord]) -> Section:
    """Each chart's caption has the titles under which its metric appears above, so that the filter finds those too."""
    groups, above = defaultdict(list), list(_charts(runs, {**LEARNING, **SPEED}))
    for name in sorted({name for run in runs for name in run.metrics}):
        titles = "; ".join(chart.title for chart in above if name in chart.caption.split(", "))
        groups[name.partition("/")[0] if "/" in name else "other"].append(_chart(runs, name, {name: "value"}, titles))
    return Section("All metrics", [Fold(f"{group} ({len(c)})", c) for group, c in groups.items()], is_searchable=True)


def training_headline(run: RunRecord) -> dict[str, str]:
    """The training figures at the top of a report, by label."""

    def change(name: str, is_noisy: bool = False) -> str:
        if not len(values := _finite(run, name)):
            return ""
        window = averaging_window(len(values)) if is_noisy else 1
        first, last = format_number(values[:window].mean()), format_number(values[-window:].mean())
        return f"{first} → {last}{f' (means of {window:,} steps)' * (window > 1)}" if len(values) > 1 else last

    validations = [match for name in sorted(run.metrics) if (match := VALIDATION.fullmatch(name))][:2]
    times, rates, baselines = (_finite(run, name) for name in (STEP_TIME, THROUGHPUT, "val/length_baseline"))
    return {
        "Reward": change(REWARD, is_noisy=True),
        **{f"Validation {match[1]}": change(match[0]) for match in validations},
        "Loss": change("train/loss", is_noisy=True),
        "Held-out loss": change("val/loss"),
        "Held-out accuracy": change("val/accuracy"),
        "Length baseline": format_number(baselines[-1]) if len(baselines) else "",
        "Time in steps": format_duration(times.sum()) if len(times) else "",
        "Tokens/s a rank": format_number(np.median(rates)) if len(rates) else "",
    }


def _charts(runs: Sequence[RunRecord], panels: Panels) -> Iterator[Chart]:
    names = sorted({name for run in runs for name in run.metrics})
    for title, wanted in panels.items():
        if isinstance(wanted, re.Pattern):
            for match in list(filter(None, map(wanted.fullmatch, names)))[:MAX_CHARTS_PER_PATTERN]:
                yield _chart(runs, f"{title}: {match[1]}", {match[0]: "mean"}, match[0])
        elif present := {name: label for name, label in wanted.items() if name in names}:
            yield _chart(runs, title, present, ", ".join(present))


def _chart(runs: Sequence[RunRecord], title: str, labels: Mapping[str, str], caption: str) -> Chart:
    def line(run: RunRecord, place: int, label: str, series: Series) -> Line:
        return Line(label, series, place) if len(runs) == 1 else Line.of_run(run, label, series, place)

    lines = [
        line(run, place, label, run.metrics[name])
        for run in runs
        for place, (name, label) in enumerate(labels.items())
        if name in run.metrics
    ]
    last = max(run.step for run in runs if labels.keys() & run.metrics.keys())
    return Chart(title, lines, caption, span=(0, max(last, 1)))


def _seconds_by_phase(run: RunRecord) -> dict[str, float]:
    """Mean seconds of each phase over all steps. Validation is added on top, as verl times it outside the step."""
    steps = _finite(run, STEP_TIME)
    totals = {label: _finite(run, f"timing_s/{name}").sum() for name, label in PHASES.items()}
    if not len(steps) or not any(total > 0 for total in totals.values()):
        return {}
    totals |= {"other": steps.sum() - sum(totals.values()), "validation": _finite(run, "timing_s/testing").sum()}
    return {label: float(total) / len(steps) for label, total in totals.items() if total > 0}


def _finite(run: RunRecord, name: str) -> np.ndarray:
    return run.metrics[name].finite if name in run.metrics else np.empty(0)
