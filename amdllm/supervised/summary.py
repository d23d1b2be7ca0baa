"""What the supervised commands print before a run, during it and after it."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console

from amdllm.core.console import print_lines
from amdllm.core.problems import counted
from amdllm.core.runs.events import Metrics
from amdllm.core.runs.progress import Progress
from amdllm.supervised.plan import SupervisedPlan
from amdllm.supervised.run import SupervisedRun

PRODUCTS = {"sft": "SFT of", "dpo": "DPO of", "reward_model": "a reward model from"}


def print_supervised_plan(console: Console, plan: SupervisedPlan) -> None:
    config, resources, rows = plan.config, plan.resources, plan.rows
    is_sft, arguments = config.fit.command == "sft", config.fit.args
    unit = "rows" if is_sft else "pairs"
    counts = f"{len(rows.train):,} training {unit}, {len(rows.validation or ()):,} for validation"
    device = "worker" if resources.platform == "cpu" else "GPU"
    workers = f"{config.trainer.nnodes} x {config.trainer.n_gpus_per_node} {device}"
    passes = f"{arguments.gradient_accumulation_steps} x {arguments.per_device_train_batch_size} on each worker"
    lines = {
        "train": f"{PRODUCTS[config.fit.command]} {plan.model}, {counted(plan.steps, 'step')}",
        "step": f"{config.fit.batch_size} {unit}: {passes}",
        "data": "; ".join([counts, *rows.notes]),
        **({"loss": f"on the assistant's tokens, up to {plan.stop}"} if is_sft else {}),
        "on": f"{resources.platform}, {workers} ({resources.how}); {'FSDP' if arguments.get('fsdp') else 'DDP'}",
        "workarounds": ", ".join(entry.name for entry in plan.workarounds) or "none apply",
        "run folder": config.run.dir,
    }
    print_lines(console, lines, plan.problems)


class SupervisedProgress(Progress):
    def show_metrics(self, metrics: Metrics) -> None:
        values = metrics.values
        if "train/loss" in values:
            accuracy = f"  accuracy {values['train/accuracy']:.2f}" if "train/accuracy" in values else ""
            self.show_step(metrics, f"loss {values['train/loss']:.3f}{accuracy}")
        if "val/loss" in values:
            accuracy = f", accuracy {values['val/accuracy']:.3f}" if "val/accuracy" in values else ""
            self.console.print(f"validation at step {metrics.step}: loss {values['val/loss']:.3f}{accuracy}")


def supervised_result(run: SupervisedRun) -> dict[str, Any]:
    """The command's JSON result. Its `validation` belongs to the step whose model was kept."""
    rows = {row["step"]: row for row in run.metrics.rows}
    result = {"status": run.state["status"], "step": run.state["step"], "run_dir": str(run.path)}
    return result | {
        "model": str(run.model),
        "report": run.report.path,
        "model_step": run.state["model_step"],
        "validation": _validation(rows.get(run.state["model_step"], {})),
        "validation_before": _validation(rows.get(0, {})),
        "left_out": dict(run.plan.rows.left_out),
    }


def print_supervised_result(console: Console, result: Mapping[str, Any]) -> None:
    lines, after, before = {}, result["validation"], result["validation_before"]
    if after:
        lines["loss"] = f"{after['loss']:.3f} on held-out rows" + (f", from {before['loss']:.3f}" if before else "")
    if after and "accuracy" in after:
        interval = f"95% interval {after['accuracy_low']:.1%} to {after['accuracy_high']:.1%}"
        lines["accuracy"] = f"{after['accuracy']:.1%} ({interval}); length alone gets {after['length_baseline']:.1%}"
        lines["scores"] = f"mean {after['score_mean']:.2f}, standard deviation {after['score_std']:.2f}"
    of_step = f", of step {result['model_step']}" if result["model_step"] != result["step"] else ""
    print_lines(console, lines | {"model": result["model"] + of_step})


def _validation(row: Mapping[str, Any]) -> dict[str, Any] | None:
    values = {name.removeprefix("val/"): value for name, value in row.items() if name.startswith("val/")}
    return values if values and None not in values.values() else None
