"""The plan's memory estimate, beside the peak of a real run on one otherwise idle GPU.

    python benchmarks/memory_estimate.py FOLDER --data train.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Each setting trains a random Qwen for two steps, so that the optimizer's state exists. Its answers run to the length
limit and its prompts come near theirs, as the estimate assumes. The peak is all memory in use on the device, sampled
every 10 ms, less this script's own. FOLDER keeps each run with its trace, and a setting that has a result there is not
run again.

`two-ranks` runs under tests/stacks/one_card.py, and compares one rank's estimate with half of the peak. With --shared,
only the run's own processes count, so the GPU need not be idle.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from device_memory import SAMPLE_EVERY_S, DescendantsTrace, MemoryTrace, beside_estimate, planned_memory
from random_model import write_random_model

ONE_CARD = Path(__file__).parents[1] / "tests/stacks/one_card.py"
COMMON = """
    algorithm.adv_estimator=grpo data.train_batch_size=32 data.max_prompt_length=128 data.max_response_length=640
    A.actor.ppo_mini_batch_size=32 A.rollout.n=8 A.rollout.max_num_seqs=256 trainer.n_gpus_per_node=1
    trainer.total_training_steps=2 trainer.val_before_train=false trainer.save_freq=-1
    A.rollout.tensor_model_parallel_size=1 data.filter_overlong_prompts=true
"""
# Each has its peak in another phase, or from another part.
SETTINGS = {
    "derived": ("qwen-0.5b", "A.rollout.gpu_memory_utilization=0.2"),
    "checkpointed": (
        "qwen-1.5b",
        "A.rollout.gpu_memory_utilization=0.15 A.actor.strategy=fsdp2 A.actor.use_kl_loss=true "
        "A.model.enable_gradient_checkpointing=true A.actor.ppo_max_token_len_per_gpu=49152",
    ),
    "two-ranks": (
        "qwen-0.5b",
        "trainer.nnodes=2 memory.gpu_gib=38 A.actor.use_kl_loss=true A.actor.use_dynamic_bsz=true "
        "data.train_batch_size=8 A.actor.ppo_mini_batch_size=8 A.actor.ppo_max_token_len_per_gpu=12288 "
        "A.rollout.gpu_memory_utilization=0.1 +A.rollout.engine_kwargs.vllm.kv_cache_memory_bytes=2G "
        "A.rollout.ignore_eos=true",
    ),
    "ppo": ("qwen-1.5b", "A.rollout.gpu_memory_utilization=0.3 algorithm.adv_estimator=gae"),
}


def measure(argv: list[str], run: Path, trace: MemoryTrace, wrapper: list[str]) -> dict:
    training = subprocess.Popen([*wrapper, sys.executable, "-m", "amdllm.train", *argv, f"run.dir={run}"])
    while training.poll() is None:
        trace.sample()
        time.sleep(SAMPLE_EVERY_S)
    if training.returncode:
        sys.exit(f"{run} failed.")
    return {"device": torch.cuda.get_device_name(), "estimate": planned_memory(run), "trace_s_gib": trace.points}


def report(name: str, result: dict) -> None:
    measured = max(used for _, used in result["trace_s_gib"]) / (2 if name == "two-ranks" else 1)
    print(f"{name:<14}{beside_estimate(result['estimate'], measured)} ({result['device']})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", required=True, help="GSM8K's training file")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["derived", "checkpointed", "ppo"])
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--shared", action="store_true")
    given = parser.parse_args()
    for name in given.settings:
        architecture, argv = SETTINGS[name]
        model, result = given.folder / architecture, given.folder / f"{name}.json"
        if not result.exists():
            if not (model / "config.json").exists():
                write_random_model(model, architecture, given.tokenizer)
            job = f"{COMMON} {argv}".replace("A.", "actor_rollout_ref.").split()
            job += [f"model={model}", f"data.train_files={given.data}", *given.overrides]
            trace, wrapper = DescendantsTrace() if given.shared else MemoryTrace(), [sys.executable, str(ONE_CARD)]
            result.write_text(json.dumps(measure(job, given.folder / name, trace, wrapper * (name == "two-ranks"))))
        report(name, json.loads(result.read_text()))
