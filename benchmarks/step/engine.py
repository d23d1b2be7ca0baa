"""The training engine alone, stock verl's beside amdllm's, with no Ray and no vLLM.

    python -m benchmarks.step.engine FOLDER --data train.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.step.engine FOLDER --arms fsdp fsdp2+triton amdllm amdllm-fused_layers --profile
    python -m benchmarks.step.engine FOLDER --cpu

An arm is `published`, a choice of the best stock's options (arms.py), `amdllm`, `amdllm-PART-PART` without those parts
of the tuned path, or `amdllm+PART+PART` with only those. Settings, model and rows are those of the whole-step
benchmark, and amdllm's come from its plan. Each arm gets a process, which calls verl's worker as the trainer does: old
log-probabilities, the reference's, then the update. Responses are random tokens. What amdllm saves in the trainer, such
as `reuse_log_probs`, does not show here.

The ratio is to the fastest stock arm of the same command. The gradient's norm is of the first update, and should agree
between arms. Peak memory is what PyTorch has allocated. Results are added to FOLDER/engine.jsonl as each arm ends.
"""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from amdllm.rl.config import TunedPath
from benchmarks.step import arms
from benchmarks.step.setting import Machine, Setting, shared_arguments
from benchmarks.step.workloads import MINI_BATCHES, WORKLOADS, Workload

PARTS = [name for name in vars(TunedPath()) if name != "enabled"]
PHASES, LOG_LINES = ("old", "ref", "update"), 25


def parts_off(arm: str) -> list[str]:
    named = re.split("[+-]", arm)[1:]
    if not set(named) <= set(PARTS) or ("+" in arm and "-" in arm):
        raise SystemExit(f"{arm}: join parts with either + or -, from among {', '.join(PARTS)}.")
    return [part for part in PARTS if (part in named) != ("+" in arm)]


def is_ours(arm: str) -> bool:
    return re.split("[+-]", arm)[0] == "amdllm"


def stock_job(setting: Setting, workload: Workload, arm: str, given) -> tuple[dict, dict]:
    is_published = arm == "published"
    argv = arms.published(setting, workload) if is_published else arms.best(setting, workload, arm, given.stock)
    return {"argv": argv}, arms.environment(setting, "best", setting.folder / "engine/caches")


def amdllm_job(setting: Setting, workload: Workload, arm: str, given) -> tuple[dict, dict]:
    off = parts_off(arm)
    further = [*(arms.best_batching(setting, workload) if given.same_batching else []), *given.amdllm]
    argv = arms.amdllm(setting, workload, [*further, *(f"tuned_path.{part}=false" for part in off)])
    env = arms.environment(setting, "amdllm", setting.folder / "engine/caches")
    if not setting.on_cpu and {"packed_attention", "fused_head"} & set(off):  # verl's paths must not be crippled.
        env = arms.with_stand_ins(env)
    command = [sys.executable, "-m", "amdllm.plan", *argv, "output=json"]
    planned = subprocess.run(command, env=env, capture_output=True, text=True)
    if planned.returncode:
        raise SystemExit(
            f"The plan refuses {arm}:\n{planned.stderr}{json.loads(planned.stdout or '{}').get('problems')}"
        )
    plan = json.loads(planned.stdout)
    return {"config": plan["config"]}, env | plan["env"]


def measure(setting: Setting, workload: Workload, arm: str, given) -> dict | None:
    """None if the arm fails, as one that runs out of memory must not cost the others."""
    job, env = (amdllm_job if is_ours(arm) else stock_job)(setting, workload, arm, given)
    stem = setting.folder / "engine" / f"{workload.name}_{arm}"
    result, log, job_file = (Path(f"{stem}.{suffix}") for suffix in ("result.json", "log", "job.json"))
    job |= {
        "data": str(setting.data(workload)),
        "prompts": workload.prompts // MINI_BATCHES * given.mini_batches,
        "steps": setting.steps,
        "profile": given.profile and f"{stem}.profile.txt",
        "result": str(result),
    }
    stem.parent.mkdir(exist_ok=True)
    job_file.write_text(json.dumps(job))
    with log.open("w") as output:
        command = [sys.executable, "-m", "benchmarks.step.engine_steps", job_file]
        if subprocess.run(command, env=env, stdout=output, stderr=output).returncode:
            print(f"{workload.name} {arm} failed. From {log}:", *log.read_text().splitlines()[-LOG_LINES:], sep="\n")
            return None
    found = {"workload": workload.name, "arm": arm, "machine": asdict(setting.machine)} | json.loads(result.read_text())
    with (setting.folder / "engine.jsonl").open("a") as file:
        file.write(json.dumps(found) + "\n")
    return found


def step_seconds(result: dict) -> list[float]:
    return [sum(step["phases_s"].values()) for step in result["steps"][1:]]


def print_row(result: dict) -> None:
    timed = result["steps"][1:]
    phases = "".join(f"{fmean(step['phases_s'].get(phase, 0) for step in timed):9.3f}" for phase in PHASES)
    speed = sum(step["tokens"] for step in timed) / sum(step_seconds(result))
    mfu, norm = fmean(step["update_mfu"] for step in timed), result["steps"][0]["grad_norm"]
    figures = f"{speed:10,.0f}{mfu:9.1%}{result['peak_gib']:9.1f}{norm:11.5g}"
    print(f"{phases}{figures}  {result['workload']} {result['arm']}: {result['path']}", flush=True)


def print_ratios(results: list[dict]) -> None:
    if not (stock := [result for result in results if not is_ours(result["arm"])]):
        return
    fastest = min(stock, key=lambda result: sum(step_seconds(result)))
    for result in results:
        if result is not fastest:
            theirs, own = step_seconds(fastest), step_seconds(result)
            each = [one / other for one, other in zip(theirs, own, strict=True)]
            ratio = f"{sum(theirs) / sum(own):.2f} ({min(each):.2f} to {max(each):.2f})"
            print(
                f"{result['workload']} {result['arm']}: {ratio} times the fastest stock, {fastest['arm']}", flush=True
            )


if __name__ == "__main__":
    parser = shared_arguments(__doc__)
    parser.add_argument("--arms", nargs="+", help="by default the likeliest best stock, and amdllm")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "long"], default=["a", "b"])
    parser.add_argument("--mini-batches", type=int, choices=range(1, MINI_BATCHES + 1), default=1, help="in a step")
    parser.add_argument("--same-batching", action="store_true", help="give amdllm the best stock's micro-batches")
    parser.add_argument("--profile", action="store_true", help="write a table of one more step to FOLDER/engine/")
    given = parser.parse_args()
    given.arms = given.arms or [arms.likely_best(given.cpu), "amdllm"]
    for name in set(given.arms) - {"published"}:
        (parts_off if is_ours(name) else arms.stock_choice)(name)
    setting = Setting(given.folder, Machine.find(given.cpu), given.steps + 1)
    workloads = [setting.prepare(name, given) for name in given.workloads]
    print(f"{setting.machine.hardware}. Times are seconds, and MFU is verl's, of the update.")
    print("".join(f"{title:>9}" for title in PHASES) + "  tokens/s      MFU peak GiB  grad norm", flush=True)
    failures = 0
    for prepared in workloads:
        results = []
        for name in given.arms:
            if result := measure(setting, prepared, name, given):
                print_row(result)
                results.append(result)
        print_ratios(results)
        failures += len(given.arms) - len(results)
    sys.exit(bool(failures))
