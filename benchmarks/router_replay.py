"""The KL between vLLM's rollout and the trainer for a mixture of experts, with and without routing replay.

    python -m benchmarks.router_replay FOLDER MODEL [key=value ...]

Each side takes two steps of grpo_smollm at a learning rate of 0, so both measure the same weights. The figure is the
mean of verl's `rollout_corr/k3_kl`.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from amdllm.core.runs.metrics import read_metrics

JOB = """
    +recipe=grpo_smollm trainer.total_training_steps=2 trainer.val_before_train=false trainer.test_freq=-1
    trainer.save_freq=-1 data.train_batch_size=16 data.max_response_length=128 A.actor.ppo_mini_batch_size=16
    A.actor.optim.lr=0 A.rollout.temperature=1 A.rollout.ignore_eos=true recovery.restarts=0
"""
METRICS = ("rollout_corr/k3_kl", "training/rollout_actor_probs_pearson_corr")


def measure(run: Path, argv: list[str]) -> dict[str, float]:
    job = JOB.replace("A.", "actor_rollout_ref.").split()
    subprocess.run([sys.executable, "-m", "amdllm.train", *job, *argv, f"run.dir={run}"], stdout=sys.stderr, check=True)
    rows = read_metrics(run / "metrics.jsonl")
    return {name: fmean(row[name] for row in rows if name in row) for name in METRICS}


def main(folder: Path, argv: list[str]) -> None:
    plain, replayed = measure(folder / "plain", argv), measure(folder / "replayed", [*argv, "+mode=router_replay"])
    print(json.dumps({"plain": plain, "replayed": replayed, "kl_ratio": replayed[METRICS[0]] / plain[METRICS[0]]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), [f"model={sys.argv[2]}", *sys.argv[3:]])
