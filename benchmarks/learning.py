"""Whether GRPO makes SmolLM2 more accurate on held-out problems, with the tuned path on and off.

    python -m benchmarks.learning FOLDER [--seeds 0 1 2] [--picture FILE] [--overrides KEY=VALUE ...]

The runs that FOLDER lacks share one GPU side by side, since nothing is timed. Validation is greedy, and a question that
was drawn twice counts once. To rule out the format as the cause of a gain, the base model is also scored generously:
it is right if the result is anywhere in its response. The commonest result shows what ignoring the question gets.
Without flash-attn, verl's own path gets step/stand_ins/.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean, mode

from amdllm.core.runs.documents import read_state
from amdllm.evaluation.intervals import Estimate, difference_of, mean_of
from benchmarks.step.arms import with_stand_ins

PATHS = {"tuned": "true", "stock": "false"}
LABELS = {"tuned": "amdllm's tuned path", "stock": "verl's own path"}
CONFIDENCE = 0.95
JOB = """
    +recipe=grpo_smollm_reasoning_gym trainer.n_gpus_per_node=1 trainer.save_freq=-1 recovery.restarts=0
    trainer.total_training_steps=20 trainer.test_freq=5 actor_rollout_ref.rollout.free_cache_engine=false
    +actor_rollout_ref.rollout.engine_kwargs.vllm.distributed_executor_backend=uni
    actor_rollout_ref.rollout.enforce_eager=true actor_rollout_ref.rollout.gpu_memory_utilization=0.05
    +actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes=1G
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=8192
    actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=16384
    actor_rollout_ref.rollout.agent.num_workers=2 reward.num_workers=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""
Validations = dict[int, list[dict]]  # By step, with the questions in one order.


def train(folder: Path, seeds: list[int], overrides: list[str]) -> None:
    trainings = []
    for path, seed in ((path, seed) for path in PATHS for seed in seeds):
        if read_state(run := folder / f"{path}-{seed}").content.get("status") != "finished":
            own = [f"tuned_path.enabled={PATHS[path]}", f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
            command = [sys.executable, "-m", "amdllm.train", *JOB.split(), *own, *overrides, f"run.dir={run}"]
            env = with_stand_ins(dict(os.environ)) if path == "stock" else None
            trainings.append(subprocess.Popen(command, env=env, stdout=sys.stderr))
    statuses = [training.wait() for training in trainings]
    if any(statuses):
        raise SystemExit("A run failed.")


def read_validations(run: Path) -> Validations:
    def by_question(file: Path) -> list[dict]:
        rows = {row["input"]: row for row in map(json.loads, file.read_text().splitlines())}
        return [rows[question] for question in sorted(rows)]

    return dict(sorted((int(file.stem), by_question(file)) for file in run.glob("validation/*.jsonl")))


def scores(rows: list[dict]) -> list[float]:
    return [row["score"] for row in rows]


def generous_scores(rows: list[dict]) -> list[float]:
    return [float(str(row["gts"]) in re.findall(r"-?\d+", row["output"])) for row in rows]


def percent(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def print_run(name: str, validations: Validations) -> None:
    first, *_, last = validations.values()
    before, generously, after = scores(first), generous_scores(first), scores(last)
    commonest = mode(row["gts"] for row in first)
    figures = {
        "before": mean_of(before, CONFIDENCE),
        "before, scored generously": mean_of(generously, CONFIDENCE),
        "the commonest result": mean_of([float(row["gts"] == commonest) for row in first], CONFIDENCE),
        "after": mean_of(after, CONFIDENCE),
        "gain over the generous score": difference_of(after, generously, CONFIDENCE),
    }
    print(f"{name}, {len(first)} questions:", "; ".join(f"{title} {percent(each)}" for title, each in figures.items()))


def curves_of(runs: dict[str, Validations], path: str) -> list[dict[int, float]]:
    own = [validations for name, validations in runs.items() if name.startswith(path)]
    return [{step: fmean(scores(rows)) for step, rows in validations.items()} for validations in own]


def print_spread(runs: dict[str, Validations]) -> None:
    for path in PATHS:
        curves = curves_of(runs, path)
        at_steps = {step: [curve[step] for curve in curves] for step in curves[0]}
        print(path, "; ".join(f"step {step}: {min(each):.1%} to {max(each):.1%}" for step, each in at_steps.items()))


def draw(runs: dict[str, Validations], picture: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7.5, 3.6), layout="constrained")
    for number, (path, style) in enumerate(zip(PATHS, ("o-", "s--"), strict=True)):
        for curve in (curves := curves_of(runs, path)):
            (line,) = axes.plot(list(curve), list(curve.values()), style, color=f"C{number}", alpha=0.8, markersize=4)
        line.set_label(f"{LABELS[path]}, {len(curves)} seeds")
    first_run = next(iter(runs.values()))
    axes.axhline(fmean(generous_scores(first_run[0])), color="grey", linestyle=":", label="Base model, in any format")
    axes.set_xticks(list(first_run))
    axes.set(title="SmolLM2-135M on greatest common divisors", xlabel="GRPO step", ylabel="Held-out accuracy")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    train(given.folder, given.seeds, given.overrides)
    names = [f"{path}-{seed}" for path in PATHS for seed in given.seeds]
    finished = {name: read_validations(given.folder / name) for name in names}
    for name in names:
        print_run(name, finished[name])
    print_spread(finished)
    if given.picture:
        draw(finished, given.picture)
