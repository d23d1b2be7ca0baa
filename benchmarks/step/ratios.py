"""From the journal's runs to ratios. Each compares runs of one machine, which did the same work."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from benchmarks.step.journal import Run, Step

# Each ratio's baseline, and the arm that is compared with it.
THROUGHPUT = {
    "a_published": ("a_published", "a_amdllm"),
    "a_best": ("a_best", "a_amdllm"),
    "b_best": ("b_best", "b_amdllm"),
    "long_best": ("long_best", "long_amdllm"),
    "long_triton": ("long_triton", "long_amdllm"),
    "long_random_best": ("long_random_best", "long_random_amdllm"),
    "hybrid_best": ("hybrid_best", "hybrid_amdllm"),
    "moe_best": ("moe_best", "moe_amdllm"),
    "moe_loop": ("moe_loop", "moe_amdllm"),
    "moe_tuned_over_default": ("moe_amdllm", "moe_tuned"),
    "moe_tuned_over_untuned": ("moe_untuned", "moe_tuned"),
}


class Incomparable(Exception):
    pass


@dataclass(frozen=True)
class Ratio:
    value: float
    each_step: list[float]  # Empty for a start, which is timed once.
    drift: float | None  # How many times as fast the host ran Python for amdllm as for stock.
    stock: Run
    amdllm: Run


def timed_steps(run: Run) -> list[tuple[Step, float]]:
    """Each step but the first, with the seconds since the end of the one before."""
    return [(step, step.ended_s - earlier.ended_s) for earlier, step in pairwise(run.steps)]


def throughput_ratio(runs: list[Run], name: str) -> Ratio:
    timed, (baseline, own_arm) = [run for run in runs if timed_steps(run)], THROUGHPUT[name]
    stock, ours = _pair(timed, lambda run: run.arm == baseline, own_arm, _seconds_a_token)
    seconds = [(theirs, own) for (_, theirs), (_, own) in zip(timed_steps(stock), timed_steps(ours), strict=False)]
    whole = sum(theirs for theirs, _ in seconds) / sum(own for _, own in seconds)
    drift = _drift(stock.steps[1:], ours.steps[1:])
    return Ratio(whole, [theirs / own for theirs, own in seconds], drift, stock, ours)


def startup_ratio(runs: list[Run], caches: str) -> Ratio:
    """On workload A, against the stock arm that was quickest to start."""
    alike = [run for run in runs if run.caches == caches]
    stock, ours = _pair(alike, lambda run: run.arm in ("a_published", "a_best"), "a_amdllm", _startup_s)
    return Ratio(_startup_s(stock) / _startup_s(ours), [], _drift(stock.steps[:1], ours.steps[:1]), stock, ours)


def all_ratios(runs: list[Run]) -> dict[str, Ratio | Incomparable]:
    wanted = {name: (throughput_ratio, name) for name in THROUGHPUT}
    wanted |= {"startup": (startup_ratio, "warm"), "startup_cold": (startup_ratio, "cold")}
    found: dict[str, Ratio | Incomparable] = {}
    for name, (ratio, argument) in wanted.items():
        try:
            found[name] = ratio(runs, argument)
        except Incomparable as reason:
            found[name] = reason
    return found


def _pair(
    runs: list[Run], is_baseline: Callable[[Run], bool], own_arm: str, cost: Callable[[Run], float]
) -> tuple[Run, Run]:
    """amdllm's latest run on a machine that also ran the baseline, and the baseline's best run there."""
    baselines, own = list(filter(is_baseline, runs)), [run for run in runs if run.arm == own_arm]
    if not baselines or not own:
        raise Incomparable("not measured")
    for ours in reversed(own):
        if beside := [run for run in baselines if run.machine == ours.machine]:
            if not (alike := [run for run in beside if _did_the_same_work(run, ours)]):
                raise Incomparable("refused: the two sides' tokens or rewards differ")
            return min(alike, key=cost), ours
    raise Incomparable("refused: the two sides ran on different machines")


def _did_the_same_work(one: Run, other: Run) -> bool:
    return all(
        (step.number, step.tokens) == (twin.number, twin.tokens)
        and math.isclose(step.reward, twin.reward, abs_tol=1e-5)
        for step, twin in zip(one.steps, other.steps, strict=False)
    )


def _drift(stock: list[Step], ours: list[Step]) -> float | None:
    pairs = zip(stock, ours, strict=False)
    each_step = [theirs.loop_ms / own.loop_ms for theirs, own in pairs if theirs.loop_ms and own.loop_ms]
    return fmean(each_step) if each_step else None


def _seconds_a_token(run: Run) -> float:
    return (run.steps[-1].ended_s - run.steps[0].ended_s) / sum(step.tokens for step in run.steps[1:])


def _startup_s(run: Run) -> float:
    return run.steps[0].ended_s
