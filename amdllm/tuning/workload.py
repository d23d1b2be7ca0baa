"""`tune.workload`: the sizes at which a training run spent its time, and what tuning them saves in its step."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import Any

from amdllm.core.planning.draft import Draft
from amdllm.core.planning.paths import expanded
from amdllm.core.problems import refusal, warning
from amdllm.core.runs.metrics import METRICS_FILE, read_metrics
from amdllm.kernels.experts_tiles import FORWARD_GEMMS
from amdllm.tuned_files.moe.files import LADDER
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuned_files.workload import KEY, Workload, by_nearest, power_of_2_near

MIN_SHARE = 0.005  # A size is searched if it has this share of the calls or of the tokens.
USUAL_MICRO_BATCHES, MAX_MICRO_BATCH = (4096, 16384), 32768  # Beyond that, tiles hardly depend on the size.


def read_workload(draft: Draft, shape: MoeShape) -> tuple[Workload | None, float | None]:
    """The workload, and the seconds of its run's step. The first step, which compiles, counts only if it is alone."""
    if not draft[KEY]:
        return None, None
    workload = Workload.read(folder := expanded(draft[KEY], KEY))
    if (experts := len(workload.loads[0])) != shape.routed_over:
        message = f"That run's model has {experts} experts, and this one {shape.routed_over}."
        raise refusal(message, KEY, fix="give `tune` the recipe and model of that run")
    if not workload.rollout:
        message = "That run did not count its rollout's batches, so vLLM's usual sizes are tuned."
        draft.problems.append(warning(message, KEY, fix="record a run with vLLM and the tuned path"))
    steps_s = [seconds for row in read_metrics(folder / METRICS_FILE) if (seconds := row.get("timing_s/step"))]
    return workload, median(steps_s[1:] or steps_s) if steps_s else None


def rollout_sizes(workload: Workload | None) -> list[int]:
    if not (workload and workload.rollout):
        return list(LADDER)
    prefills = {power_of_2_near(tokens) for tokens in workload.rollout if tokens > LADDER[-1]}
    return _frequent(by_nearest(workload.rollout, {*LADDER, *prefills}))


def training_sizes(workload: Workload | None) -> list[int]:
    calls = Counter[int]()
    for tokens, count in workload.forward.items() if workload else ():
        calls[min(power_of_2_near(tokens), MAX_MICRO_BATCH)] += count
    return _frequent(calls) or list(USUAL_MICRO_BATCHES)


def _frequent(calls: Counter[int]) -> list[int]:
    tokens = sum(size * count for size, count in calls.items())
    return sorted(
        size for size, count in calls.items() if max(count / calls.total(), size * count / tokens) >= MIN_SHARE
    )


def expected_gain(
    workload: Workload, step_s: float, rollout: Mapping[str, Any], training: Mapping[str, Any] | None
) -> dict[str, float]:
    """The seconds that the evidence saves in a step with default kernels, if the GPU sets its pace throughout."""
    layers, rows = len(workload.loads), {int(tokens): row for tokens, row in rollout["batch_sizes"].items()}
    verdict = rollout.get("speed_up_over_aiter")
    calls = by_nearest(workload.rollout, rows) if not verdict or verdict["is_faster"] else {}
    rollout_s = layers * sum(count * _saved_us(rows[tokens]) for tokens, count in calls.items()) / 1e6
    training_s = layers * _saved_in_training_us(workload, training["tokens"]) / 1e6 if training else 0.0
    left_s = step_s - rollout_s - training_s
    speed_up = {"speed_up": step_s / left_s} if left_s > 0 else {}  # That run may have been on a faster GPU.
    return {"step_s": step_s, "saved_in_rollout_s": rollout_s, "saved_in_training_s": training_s} | speed_up


def _saved_in_training_us(workload: Workload, by_size: Mapping[str, Mapping[str, Any]]) -> float:
    saved_us = 0.0
    for is_forward, calls in ((True, workload.forward), (False, workload.backward)):
        for tokens, count in calls.items():
            size = min(by_size, key=lambda size: abs(math.log(int(size) / tokens)))
            rows = [row for gemm, row in by_size[size].items() if (gemm in FORWARD_GEMMS) == is_forward]
            saved_us += count * sum(map(_saved_us, rows)) * tokens / int(size)
    return saved_us


def _saved_us(row: Mapping[str, Any]) -> float:
    return (row.get("aiter_us") or row["baseline_us"] or row["us"]) - row["us"] if row["us"] else 0.0
