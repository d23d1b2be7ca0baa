"""What `tune` prints about experts and attention: its plan, its result, and a dry run's shape and file name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from amdllm.core.console import output_to, print_lines
from amdllm.core.problems import warning
from amdllm.tuned_files.attention import AttentionTiles
from amdllm.tuned_files.moe.files import CONFIGS, LIKELY_DEVICE_NAMES, vllm_name
from amdllm.tuned_files.training import TrainingTiles
from amdllm.tuning.moe.plan import TuningPlan
from amdllm.tuning.run import TuningRun
from amdllm.tuning.workload import expected_gain

OUTCOME_WORDS = {"baseline": "kept default", "baseline fails": "default fails"}
TIME_COLUMNS = ("default µs", "tuned µs", "speed-up", "noise")


def print_tuning_plan(console: Console, plan: TuningPlan, files: Sequence[str] = ()) -> None:
    resources, sizes = plan.resources, plan.batch_sizes
    lines = {"replay" if plan.recording else "model": plan.model}
    if shape := plan.shape:
        layout = "whole experts on each" if shape.routed_over != shape.E else "a slice of every expert on each"
        lines["shape"] = f"{shape}" + (f" ({plan.ranks} ranks, {layout})" if plan.ranks > 1 else "")
        lines["batch sizes"] = f"{len(sizes)}, from {sizes[0]} to {sizes[-1]} tokens"
    if plan.training:
        lines["trainer"] = f"{plan.training.shape}, at {' and '.join(map('{:,}'.format, plan.training.tokens))} tokens"
    if kernel := plan.attention:
        lines["attention"] = (
            f"{kernel.shape} on a rank, in {kernel.backend}'s cache, up to {kernel.max_length:,} tokens"
        )
    if plan.workload:
        lines["workload"] = plan.config.tune.workload
    if resources:
        lines["on"] = f"{resources.platform}, {sum(resources.gpus)} GPU ({resources.how})"
    if plan.config.tune.dry_run:
        lines["file"] = (", ".join(files) or "depends on the GPU") if plan.shape else AttentionTiles.file
    else:
        lines["run folder"] = plan.config.run.dir
    print_lines(console, lines, plan.problems)


def tuning_result(run: TuningRun, files: list[dict[str, Any]]) -> dict[str, Any]:
    """The evidence for vLLM's files and the tuned tiles, and with a workload the gain expected of its step."""
    plan, gain = run.plan, None
    found = TrainingTiles.find(run.path), AttentionTiles.find(run.path)
    training, attention = (tiles.evidence if tiles else {} for tiles in found)
    if plan.workload and plan.step_s:
        gain = expected_gain(plan.workload, plan.step_s, files[0], training.get(str(files[0]["device"]["arch"])))
    return {"files": files, "training": training, "attention": attention, "step_gain": gain}


def print_tuning_result(console: Console, run: TuningRun, result: dict[str, Any]) -> None:
    for evidence in result["files"]:
        rows = [[tokens, *_cells(row), _us(row["floor_us"])] for tokens, row in evidence["batch_sizes"].items()]
        _print_table(console, ["tokens", *TIME_COLUMNS, "roofline µs"], rows)
        failures = "".join(f", {count} {kind}" for kind, count in evidence["failures"].items())
        lines = {
            "default": evidence["baseline"],
            "trials": f"{evidence['trials']:,}, timed {evidence['timed']}{failures}",
            "file": str(run.path / CONFIGS / evidence["file"]),
        }
        print_lines(console, lines | ({"AITER": text} if (text := describe_aiter(evidence)) else {}))
    for kernel, title in (("training", "the trainer's GEMM"), ("attention", "the attention's queries")):
        for evidence in result[kernel].values():
            by_size = evidence["tokens"].items()
            rows = [[variant, size, *_cells(row)] for size, variants in by_size for variant, row in variants.items()]
            _print_table(console, [title, "tokens", *TIME_COLUMNS], rows)
    if gain := result["step_gain"]:
        print_lines(console, {"whole step": describe_gain(gain)})
    in_vllm = f", or VLLM_TUNED_CONFIG_FOLDER={run.path / CONFIGS}" if result["files"] else ""
    print_lines(console, {"to use it": f"tuning_run={run.path}{in_vllm}"})


def describe_aiter(evidence: Mapping[str, Any]) -> str | None:
    if verdict := evidence.get("speed_up_over_aiter"):
        effect = "replaces it with the file" if verdict["is_faster"] else "leaves it on"
        return f"The tuned configs are {verdict['value']:.3f}x as fast as AITER, so tuning_run {effect}."
    failure = evidence.get("aiter_failure")
    return f"AITER could not be timed, so tuning_run leaves it on: {failure}" if failure else None


def describe_gain(gain: Mapping[str, float]) -> str:
    saved = (
        "{saved_in_rollout_s:.2f} s in the rollout and {saved_in_training_s:.2f} s in the trainer, of {step_s:.2f} s"
    )
    ratio = f", for a speed-up of at most {gain['speed_up']:.3f}x" if "speed_up" in gain else ""
    return f"Tuning should save {saved.format(**gain)}{ratio}."


def _us(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def _cells(row: Mapping[str, Any]) -> list[str]:
    outcome = OUTCOME_WORDS.get(row["outcome"], row["outcome"])
    gain = f"{row['baseline_us'] / row['us']:.3f}x" if outcome == "tuned" else outcome
    return [_us(row["baseline_us"]), _us(row["us"]), gain, "" if row["noise"] is None else f"{row['noise']:.1%}"]


def _print_table(console: Console, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console.print(table, soft_wrap=False)


def describe_dry_run(plan: TuningPlan) -> dict[str, Any]:
    files, kernel = _file_names(plan) if plan.shape else [], plan.attention
    return {
        "shape": plan.shape.as_json() if plan.shape else None,
        "file": files[0] if files else None,
        "files": files,
        "batch_sizes": plan.batch_sizes,
        "training_tokens": plan.training.tokens if plan.training else None,
        "attention": kernel.shape._asdict() | kernel.conditions if kernel else None,
        "problems": [asdict(problem) for problem in plan.problems],
    }


def _file_names(plan: TuningPlan) -> list[str]:
    if name := plan.config.tune.device_name or (plan.recording and plan.recording.device):
        return [vllm_name(plan.experts, name)]
    if plan.resources and not plan.resources.assumed:
        from amdllm.tuning.moe.tuner import ask_file_names

        with output_to(Path(os.devnull)):
            return ask_file_names(plan)
    key, platform = "tune.device_name", plan.resources.platform if plan.resources else None
    if platform not in LIKELY_DEVICE_NAMES:
        plan.problems.append(
            warning("The file name depends on the GPU, and none was found.", key, fix=f"platform=mi300x, or {key}=NAME")
        )
        return []
    if platform in ("mi350x", "mi355x"):
        message = "The device name is a guess: vLLM calls this GPU whatever amdsmi does."
        plan.problems.append(warning(message, key, fix="none is needed, as a real run asks vLLM"))
    return [vllm_name(plan.experts, LIKELY_DEVICE_NAMES[platform])]
