"""The table of runs, the ratios, and the results file."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from amdllm.core.files import write_text
from amdllm.tuning.ab.driver import Ratio as PairedRatio
from benchmarks.device_memory import beside_estimate
from benchmarks.step.journal import Run
from benchmarks.step.ratios import Incomparable, Ratio, timed_steps

COLUMNS = {"gen": "generate", "old_log_prob": "old", "ref": "ref", "update_actor": "update", "update_weights": "sync"}
MAX_DRIFT = 1.25


def print_report(runs: list[Run], ratios: dict[str, Ratio | Incomparable]) -> None:
    titles = ["start", *COLUMNS.values(), "other", "step", "tokens/s", "MFU", "peak GiB"]
    for machine, hardware in dict.fromkeys((run.machine, run.hardware) for run in runs):
        print(f"\n{hardware} ({machine}). Times are seconds, and MFU is verl's, of the update.")
        print(f"{'arm':<20}{'caches':<7}" + "".join(f"{title:>10}" for title in titles))
        own = [run for run in runs if run.machine == machine]
        for run in own:
            print(f"{run.arm:<20}{run.caches:<7}" + "".join(f"{cell:>10}" for cell in _cells(run)))
        for run in own:
            if run.estimate and timed_steps(run):
                print(f"{run.arm}: {beside_estimate(run.estimate, run.steps[-1].peak_gib)}")
    print()
    for name, ratio in ratios.items():
        print(f"{name:<24}{_describe(ratio) if isinstance(ratio, Ratio) else ratio}")


def print_starts(runs: list[Run]) -> None:
    for run in runs:
        print(f"\n{run.arm}, {run.caches}, {run.hardware}: step 1 ended at {run.steps[0].ended_s:.1f} s")
        print(f"{'from':>7}{'to':>7}{'CPU s':>7}  busy")
        for stretch in run.steps[0].timeline:
            count = f"{stretch.processes} x " * (stretch.processes > 1)
            times = "".join(f"{seconds:>7.1f}" for seconds in (stretch.began_s, stretch.ended_s, stretch.cpu_s))
            print(f"{times}  {count}{stretch.kind} {stretch.doing}".rstrip())


def write_results(file: Path, ratios: dict[str, Ratio | Incomparable]) -> None:
    """A ratio that is not measured is null. With none measured, nothing is written."""
    if not (measured := {name: ratio for name, ratio in ratios.items() if isinstance(ratio, Ratio)}):
        return
    runs = [run for ratio in measured.values() for run in (ratio.stock, ratio.amdllm)]
    results = {
        "hardware": "; ".join(dict.fromkeys(run.hardware for run in runs)),
        "command": "; ".join(dict.fromkeys(run.command for run in runs)),
        "ratios": {name: round(measured[name].value, 3) if name in measured else None for name in ratios},
        "measurements": {name: asdict(ratio) for name, ratio in measured.items()},
    }
    write_text(file, json.dumps(results, indent=1) + "\n")
    print(f"\nWrote {file}")


def _cells(run: Run) -> list[str]:
    cells = [f"{run.steps[0].ended_s:.1f}"]
    if not (timed := timed_steps(run)):
        return cells
    steps, step_s = [step for step, _ in timed], fmean(seconds for _, seconds in timed)
    phases = [fmean(step.phases_s.get(phase, 0) for step in steps) for phase in COLUMNS]
    cells += [f"{seconds:.2f}" for seconds in (*phases, step_s - sum(phases), step_s)]
    cells.append(f"{fmean(step.tokens for step in steps) / step_s:,.0f}")
    mfus = [step.update_mfu for step in steps if step.update_mfu is not None]
    return [*cells, f"{fmean(mfus):.1%}" if mfus else "-", f"{peak:.1f}" if (peak := steps[-1].peak_gib) else "-"]


def _describe(ratio: Ratio) -> str:
    spread = f"one start each, against {ratio.stock.arm}"
    if steps := ratio.each_step:
        spread = f"{min(steps):.2f} to {max(steps):.2f} over {len(steps)} steps"
        if len(steps) > 1:
            spread += ", 95%: {0.low:.3f} to {0.high:.3f}".format(PairedRatio.of(steps, [1.0] * len(steps)))
    line = f"{ratio.value:.2f}  ({spread}; {ratio.amdllm.hardware})"
    if ratio.drift and not 1 / MAX_DRIFT <= ratio.drift <= MAX_DRIFT:
        line += f"  Unfair: the cores ran {ratio.drift:.2f} times as fast for amdllm. Use a new FOLDER and journal."
    return line
