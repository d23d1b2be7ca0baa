"""What `plan` and `train` print: the plan before a run, and the result after it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from amdllm.core.console import print_derived, print_lines
from amdllm.core.hardware.gpus import GIB
from amdllm.core.problems import counted
from amdllm.core.runs.folder import print_report
from amdllm.core.runs.metrics import REWARD, averaging_window
from amdllm.data.plan import TRAIN, DatasetPlan
from amdllm.rl.memory.plan import Memory
from amdllm.rl.plan import Plan
from amdllm.rl.planning.checkpoints import GB, Disk
from amdllm.rl.planning.tuned_path import describe
from amdllm.rl.run import TrainingRun

MAX_SHOWN_CHARACTERS = 200


def print_plan(console: Console, plan: Plan) -> None:
    trainer, data, rollout = plan.config.trainer, plan.config.data, plan.config.actor_rollout_ref.rollout
    resources = plan.resources
    ranks = f"{trainer.nnodes} x {trainer.n_gpus_per_node} {'rank' if resources.platform == 'cpu' else 'GPU'}"
    pools = "".join(f", and {pool.nodes} x {pool.gpus} GPU for {pool.purpose}" for pool in plan.pools)
    steps = trainer.total_training_steps
    count, unit = (steps, "step") if steps else (trainer.total_epochs, "epoch")
    # A refused value, which may be no number, is shown as it was given.
    length = counted(count, unit) if isinstance(count, int) else f"{count} {unit}s"
    algorithm = str(plan.config.algorithm.adv_estimator)
    lines = {
        "train": f"{'PPO' if algorithm == 'gae' else algorithm.upper()} on {plan.model}, {length}",
        "step": f"{data.train_batch_size} prompts x {rollout.n} responses of up to {data.max_response_length} tokens",
        "data": _describe_data(plan.datasets),
        "reward": plan.reward.description,
        "on": f"{resources.platform}, {ranks} ({resources.how}){pools}; {rollout.name} generates",
        "tuned path": describe(plan.tuned_path),
        **({"memory": _describe_memory(plan.memory)} if plan.memory else {}),
        **({"disk": _describe_disk(plan.disk)} if plan.disk and plan.disk.peak_bytes >= GB else {}),
        "workarounds": ", ".join(entry.name for entry in plan.workarounds) or "none apply",
        "run folder": plan.config.run.dir,
    }
    print_lines(console, lines, plan.problems)


def print_plan_details(console: Console, plan: Plan) -> None:
    document = plan.as_json()
    print_derived(console, document["derived"])
    console.print("\nThe workers' environment", style="bold")
    for name, value in document["env"].items():
        console.print(f"  {name}={value}  # {plan.env[name].owner}")
    if plan.memory:
        console.print("\nEstimated peak on each GPU, in GiB", style="bold")
        console.print(_memory_table(document["memory"]["phases_gib"]), soft_wrap=False)
    console.print()


def result_of(run: TrainingRun) -> dict[str, Any]:
    rewards = [row[REWARD] for row in run.metrics.rows if row.get(REWARD) is not None]
    window = averaging_window(len(rewards))
    return {
        "status": run.state["status"],
        "step": run.state["step"],
        "run_dir": str(run.path),
        "model": str(run.model) if run.model.exists() else None,
        "report": run.report.path,
        "reward": {"first": fmean(rewards[:window]), "last": fmean(rewards[-window:]), "steps": window}
        if rewards
        else None,
    }


def print_result(console: Console, run: TrainingRun) -> None:
    if count := run.plan.config.run.show_answers:
        _print_responses(console, run.plan.config.trainer.validation_data_dir, count)
    result = result_of(run)
    if reward := result["reward"]:
        steps = "step" if reward["steps"] == 1 else f"{reward['steps']} steps"
        console.print(f"reward      {reward['first']:.2f} over the first {steps}, {reward['last']:.2f} over the last")
    if result["model"]:
        console.print(f"model       {result['model']}")
    print_report(console, run)


def _describe_data(datasets: Sequence[DatasetPlan]) -> str:
    def count(dataset: DatasetPlan) -> str:
        split = "training" if dataset.key == TRAIN else "validation"
        return f"{dataset.rows:,} {split} rows" if dataset.is_known else f"{split} rows not known"

    notes = dict.fromkeys(note for dataset in datasets for found in dataset.surveys.values() for note in found.notes)
    return "; ".join([", ".join(map(count, datasets)), *notes]) or "read by the job's own class"


def _describe_memory(memory: Memory) -> str:
    peak, phase = memory.peak
    fixes = ", once the errors below are fixed" if memory.assumes_fixes else ""
    return f"an estimated {peak / GIB:.0f} of each GPU's {memory.gpu_bytes / GIB:.0f} GiB, in '{phase}'{fixes}"


def _describe_disk(disk: Disk) -> str:
    free = "" if disk.free_bytes is None else f", of {disk.free_bytes / GB:,.0f} GB free"
    return f"up to {disk.peak_bytes / GB:,.0f} GB, with {disk.checkpoint_bytes / GB:,.1f} GB a checkpoint{free}"


def _memory_table(phases: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table("", *(Column(name, justify="right") for name in phases), box=None, pad_edge=False)
    parts = dict.fromkeys(part for sizes in phases.values() for part in sizes)
    for part in sorted(parts, key=lambda part: (part == "total", part == "runtime")):
        table.add_row(f"  {part}", *(f"{sizes[part]:.1f}" if part in sizes else "" for sizes in phases.values()))
    return table


def _print_responses(console: Console, folder: str | None, count: int) -> None:
    dumps = sorted(Path(folder).glob("[0-9]*.jsonl"), key=lambda path: int(path.stem)) if folder else []
    if len(dumps) < 2:
        return
    before, after = _responses_by_prompt(dumps[0]), _responses_by_prompt(dumps[-1])
    table = Table("prompt", f"before (step {dumps[0].stem})", f"after (step {dumps[-1].stem})")
    for prompt in sorted(before.keys() & after.keys())[:count]:
        table.add_row(*(_tail(text) for text in (prompt, before[prompt], after[prompt])))
    console.print(table, soft_wrap=False)


def _responses_by_prompt(dump: Path) -> dict[str, str]:
    with dump.open(encoding="utf-8") as file:
        return {row["input"]: row["output"] for row in map(json.loads, file)}


def _tail(text: str) -> str:
    """The end of a model's text, without the escape codes that it may have written."""
    text = "".join(character if character.isprintable() else " " for character in text).strip()
    return text if len(text) <= MAX_SHOWN_CHARACTERS else f"...{text[-MAX_SHOWN_CHARACTERS:]}"
