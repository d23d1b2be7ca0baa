"""The model card of an export: how the model was trained, and the run's own results."""

import re
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from amdllm.core.planning.draft import ACTOR, GPUS, MODEL, NODES, ROLLOUT
from amdllm.core.runs.metrics import REWARD, averaging_window
from amdllm.exporting.plan import TrainedRun

SETTINGS = (
    "data.train_batch_size", "data.max_prompt_length", "data.max_response_length", f"{ROLLOUT}.n",
    f"{ROLLOUT}.temperature", f"{ACTOR}.optim.lr", f"{ACTOR}.use_kl_loss", f"{MODEL}.lora_rank",
    "fit.batch_size", "fit.max_tokens", "fit.args.learning_rate", "fit.beta",
)  # fmt: skip
LABELS = {REWARD: "Training reward", "train/loss": "Training loss", "val/loss": "Validation loss"}
PACKAGES = ("amdllm", "verl", "torch", "transformers", "vllm")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


def model_card(run: TrainedRun, name: str, step: int, dtype: str, is_adapter: bool = False) -> str:
    """Render the README.md of a model. It holds no local path, since a card is meant to be published."""
    base, periods = published_base(run), [period for period in run.periods if period.first_step <= step]
    configs = {period.first_step: period.experiment.settings for period in periods} or {1: run.config}
    estimators = dict.fromkeys(str(config.get("algorithm.adv_estimator")) for config in configs.values())
    algorithms = (
        [run.state["kind"]]
        if run.is_supervised
        else ["ppo" if estimator == "gae" else estimator for estimator in estimators]
    )
    tags = ["amdllm", *algorithms] if run.is_supervised else ["amdllm", "verl", *algorithms]
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation", "tags": tags}
    versions = next(iter(run.environment.get("nodes") or [{}])).get("versions", {})
    rows = [row for row in run.metrics if row["step"] <= step]
    template = jinja2.Template(Path(__file__).with_name("card.md.j2").read_text(), trim_blocks=True)
    return template.render(
        header=yaml.safe_dump(header | ({"base_model": base} if "/" in base else {}), sort_keys=False).strip(),
        name=name,
        base=base,
        is_adapter=is_adapter,
        algorithm=" and ".join(map(str.upper, algorithms)),
        step=step,
        dtype=dtype,
        platform=run.environment.get("platform"),
        ranks=run.config.get(NODES, 1) * run.config.get(GPUS, 1),
        software=", ".join(f"{package} {versions[package]}" for package in PACKAGES if package in versions),
        settings={key: text for key in SETTINGS if (text := _over_time(key, configs))},
        changes={period.first_step: [change.key for change in period.changes] for period in periods[1:]},
        results=_results(rows),
    )


def published_base(run: TrainedRun) -> str:
    """The starting model's hub name, or else only the name of its folder."""
    base = str(run.state.get("model"))
    return base if _HUB_NAME.fullmatch(base) and not Path(base).exists() else Path(base.removesuffix("/model")).name


def _over_time(key: str, configs: dict[int, dict[str, Any]]) -> str:
    """Describe a setting's values over the run. `configs` maps each period's first step to its settings."""
    values = [(step, config[key]) for step, config in configs.items() if config.get(key) is not None]
    starts = [next(run) for _, run in groupby(values, key=lambda pair: pair[1])]
    return ", then ".join(
        f"{value} from step {step}" if place else str(value) for place, (step, value) in enumerate(starts)
    )


def _results(rows: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    """Table rows with each metric's label, first value and last value."""

    def mean(part: list[dict[str, Any]], key: str) -> str:
        first, last = part[0]["step"], part[-1]["step"]
        steps = f"step {last}" if first == last else f"steps {first} to {last}"
        return f"{fmean(row[key] for row in part):.3f} ({steps})"

    results = []
    for key in (*LABELS, *sorted({key for row in rows for key in row if key.startswith("val-core/")})):
        if measured := [row for row in rows if row.get(key) is not None]:
            window = averaging_window(len(measured)) if key in (REWARD, "train/loss") else 1
            label = LABELS.get(key) or f"Validation, `{key.removeprefix('val-core/')}`"
            results.append((label, mean(measured[:window], key), mean(measured[-window:], key)))
    return results
