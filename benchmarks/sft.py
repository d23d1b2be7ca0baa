"""`amdllm sft` beside TRL's SFTTrainer, in tokens a second and peak memory, on one otherwise idle GPU.

    python -m benchmarks.sft MODEL train.jsonl [--trl padded padding_free padding_free+liger] [--cpu]

Both train on the same batches of GSM8K's solutions, with float32 weights, bfloat16 on a GPU, and no gradient
checkpointing. The first losses should be close: TRL also trains on the line break after a response. A step is timed by
the Trainer's callbacks on both sides, with the loading of its batch, after two that warm up. The median is used,
since a kernel may compile late. The ratio is to TRL's fastest arm. Without flash-attn, TRL gets step/stand_ins/ for
`padding_free`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoTokenizer, TrainerCallback

from amdllm.core.processes import ending_descendants
from amdllm.core.runs.metrics import METRICS_FILE, read_metrics
from benchmarks.device_memory import SAMPLE_EVERY_S, MemoryTrace
from benchmarks.step.arms import ROOT, with_stand_ins

WARM_UP = 2
SHARED = {"learning_rate": 1e-5, "num_train_epochs": 1, "gradient_checkpointing": False, "save_strategy": "no"}


class StepLog(TrainerCallback):
    """Writes TRL's steps in the form of amdllm's metrics.jsonl."""

    def __init__(self, file: Path) -> None:
        self.file, self.began_at, self.step_s = file, 0.0, 0.0

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.step_s = time.monotonic() - self.began_at

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        if "loss" in logs:
            with self.file.open("a") as file:
                print(json.dumps({"train/loss": logs["loss"], "timing_s/step": self.step_s}), file=file)
        self.began_at = time.monotonic()


def train_with_trl(given: argparse.Namespace, options: list[str], folder: Path) -> None:
    import trl
    from datasets import Dataset

    is_packed = "padding_free" in options
    attention = "flash_attention_2" if is_packed and not given.cpu else "sdpa"
    settings = trl.SFTConfig(
        folder, **SHARED, per_device_train_batch_size=given.batch, padding_free=is_packed, max_length=None,
        use_liger_kernel="liger" in options, use_cpu=given.cpu, bf16=not given.cpu, logging_steps=1, report_to=[],
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": attention},
    )  # fmt: skip
    rows = Dataset.from_list(conversations(given))
    trl.SFTTrainer(given.model, settings, train_dataset=rows, callbacks=[StepLog(folder / METRICS_FILE)]).train()


def conversations(given: argparse.Namespace) -> list[dict]:
    """Without GSM8K's `####`, for which amdllm would add an instruction to the prompt."""
    rows = map(json.loads, given.data.read_text().splitlines()[: given.batch * (given.steps + WARM_UP)])
    return [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"].replace("####", "So it is")}],
        }
        for row in rows
    ]


def measure(given: argparse.Namespace, arm: str, folder: Path) -> dict:
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if arm == "amdllm":
        (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, conversations(given))))
        fit = SHARED | {"per_device_train_batch_size": given.batch}
        argv = ["amdllm.sft", f"model={given.model}", f"data.train_files={data}", f"run.dir={folder / arm}"]
        argv += ["trainer.n_gpus_per_node=1", "fit.held_out=0", *(f"++fit.args.{key}={fit[key]}" for key in fit)]
        argv += ["platform=cpu"] * given.cpu
    else:
        argv = ["benchmarks.sft", *sys.argv[1:], "--train-into", str(folder / arm)]
        env = env if given.cpu else with_stand_ins(env)
    trace = None if given.cpu else MemoryTrace()
    with ending_descendants():  # Saving the model is not measured.
        process = subprocess.Popen([sys.executable, "-m", *argv], env=env, stdout=sys.stderr)
        steps, has_ended = [], False
        while len(steps) < WARM_UP + given.steps:
            if has_ended:
                raise SystemExit(f"{arm} ended before its last step.")
            if trace:
                trace.sample()
            time.sleep(SAMPLE_EVERY_S)
            has_ended = process.poll() is not None
            steps = [row for row in read_metrics(folder / arm / METRICS_FILE) if "train/loss" in row]
    if trace:
        trace.wait_for_release()
    step_s = median(step["timing_s/step"] for step in steps[WARM_UP:])
    return {"step_s": step_s, "first_loss": steps[0]["train/loss"], "peak_gib": trace and trace.peak_gib}


def main(given: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    chats = [row["prompt"] + row["completion"] for row in conversations(given)]
    tokens_a_step = given.batch * fmean(map(len, tokenizer.apply_chat_template(chats)["input_ids"]))
    with tempfile.TemporaryDirectory() as folder:
        results = {arm: measure(given, arm, Path(folder)) for arm in (*given.trl, "amdllm")}
    for arm, result in results.items():
        print(json.dumps({"arm": arm, "tokens_a_second": round(tokens_a_step / result["step_s"])} | result))
    fastest = min(given.trl, key=lambda arm: results[arm]["step_s"])
    print(f"amdllm is {results[fastest]['step_s'] / results['amdllm']['step_s']:.2f} times as fast as TRL's {fastest}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="GSM8K's training file, as JSON Lines")
    arms = ["padded", "padding_free", "padded+liger", "padding_free+liger"]
    parser.add_argument("--trl", nargs="+", choices=arms, default=arms[:2])
    parser.add_argument("--batch", type=int, default=32, help="rows in a step")
    parser.add_argument("--steps", type=int, default=20, help="timed steps")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--train-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train_into:
        train_with_trl(arguments, arguments.train_into.name.split("+"), arguments.train_into)
    else:
        main(arguments)
