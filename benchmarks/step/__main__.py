"""Whole training steps of stock verl and of amdllm, on one otherwise idle GPU.

    python -m benchmarks.step FOLDER --data train.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.step FOLDER --cpu

An arm is a workload (workloads.py) under AMD's published settings, the best stock settings or amdllm (arms.py). Each
has a start of its own, by `verl.trainer.main_ppo` or `amdllm.train`, since verl fixes its settings when it starts.
All train a random Qwen2.5-1.5B on the same prompts, response lengths and rewards. Without flash-attn or
causal-conv1d, stock gets stand_ins/.

`long` replays the responses of a file, 64 a step, and both sides force them in the same way (recorded.py, replay.py).
Its `triton` arm is stock with vLLM's Triton attention and no drafts, as a stand-in for ROCm. `long_random` has long
responses of random tokens. `hybrid` is workload A on Qwen3.5-2B. With --cpu, only a replayed response's length is kept.

`moe` is workload A on Qwen3-30B-A3B, cut to the layers that fit. Its `loop` arm is the best stock with transformers'
loop over experts, as a stand-in for ROCm. `tuned` is amdllm after `amdllm tune` on the workload that `moe_amdllm`
recorded, and `untuned` has small fixed tiles (tiles.py).

A step is timed from outside, between two lines of verl's file logger. The first step ends start-up, and the rest give
throughput. Each side has compile caches of its own, empty at its first start. ARM:warm starts an arm again, for one
step. MFU counts every token of the batch, including those that amdllm does not compute. Until the first step ends,
each side's processes are looked at twice a second, for --starts.

Each step goes to the journal as it ends. An arm that it holds for this machine, these settings and this code is not
run again. A ratio takes amdllm's latest run and the baseline's fastest, and only from one machine. It is marked as
unfair if the host's cores ran at different speeds for the two (pace.py).
"""

import shlex
import signal
from pathlib import Path

from benchmarks.step import arms, journal, tiles
from benchmarks.step.ratios import THROUGHPUT, all_ratios
from benchmarks.step.report import print_report, print_starts, write_results
from benchmarks.step.running import Arm, cache_state, read_packages_once, recorded_argv, run_arm
from benchmarks.step.setting import Machine, Setting, shared_arguments
from benchmarks.step.workloads import Workload

USUAL = ["a_best", "a_amdllm", "a_published", "a_best:warm", "a_amdllm:warm", "b_best", "b_amdllm"]
ARMS = sorted({*USUAL, "a_published:warm", "b_published", *(arm for pair in THROUGHPUT.values() for arm in pair)})


def measure(given, journal_file: Path) -> None:
    setting = Setting(given.folder, Machine.find(given.cpu), given.steps + 1)
    workloads = {name: setting.prepare(name, given) for name in {arm.rpartition("_")[0] for arm in given.arms}}
    for name in given.arms:
        plain, _, wants_warm = name.partition(":")
        workload_name, _, side = plain.rpartition("_")
        arm = Arm(workload_name, side, _overrides(setting, workloads[workload_name], side, given))
        same = (setting.machine.identity, arm.name, recorded_argv(setting, arm), arm.code)
        done = [run for run in journal.read(journal_file) if (run.machine, run.arm, run.words, run.code) == same]
        is_done = any(run.caches == "warm" if wants_warm else len(run.steps) >= setting.steps for run in done)
        if is_done and not given.again:
            continue
        if not (setting.folder / "caches").exists():
            read_packages_once()
        if wants_warm and cache_state(setting, arm) != "warm":
            run_arm(setting, arm, setting.steps, journal_file, _command(given))
        run_arm(setting, arm, 1 if wants_warm else setting.steps, journal_file, _command(given))


def _overrides(setting: Setting, workload: Workload, side: str, given) -> list[str]:
    best = (given.best or arms.likely_best(given.cpu, workload)).split("+")
    match side:
        case "published":
            return arms.published(setting, workload)
        case "best":
            return arms.best(setting, workload, "+".join(best), given.stock)
        case "loop":
            return arms.best(
                setting, workload, "+".join([*(name for name in best if name != "liger"), "loop"]), given.stock
            )
        case "triton":  # By default without drafts, which this attention verifies too slowly.
            choice = given.best or arms.likely_best(given.cpu)
            return arms.best(setting, workload, f"{choice}+triton_attention", given.stock)
        case "amdllm":
            return arms.amdllm(setting, workload, given.amdllm)
        case "tuned":
            return arms.amdllm(
                setting, workload, [*given.amdllm, f"tuning_run={tiles.tuned_folder(setting, given.tune)}"]
            )
        case _:  # AITER would otherwise keep the rollout's experts, where it is installed.
            untuned = f"tuning_run={tiles.untuned_folder(setting, given.tune)} {arms.ENGINE}.moe_backend=triton"
            return arms.amdllm(setting, workload, [*given.amdllm, untuned])


def _command(given) -> str:
    """The one that measures every arm with these settings."""
    inputs = ["--cpu"] if given.cpu else ["--data", "GSM8K_TRAIN", "--tokenizer", "TOKENIZER"]
    inputs += ["--responses", given.responses.name] if given.responses else []
    settings = {"--stock": given.stock, "--amdllm": given.amdllm, "--tune": given.tune}
    further = [word for flag, argv in settings.items() if argv for word in (flag, *argv)]
    options = ["--steps", str(given.steps), *(["--best", given.best] if given.best else []), *further]
    return shlex.join(["python", "-m", "benchmarks.step", "FOLDER", *inputs, *options])


if __name__ == "__main__":
    parser = shared_arguments(__doc__)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=USUAL, help="with none, it only reports")
    parser.add_argument("--best", type=arms.stock_choice, help="options of arms.py, joined with +")
    parser.add_argument("--tune", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of `amdllm tune`")
    parser.add_argument("--again", action="store_true", help="run the arms even if the journal holds them")
    parser.add_argument("--starts", action="store_true", help="also show which processes were busy when in each start")
    parser.add_argument("--journal", type=Path, help="by default in FOLDER")
    parser.add_argument("--results", type=Path, help="by default benchmarks/results/step.json, and in FOLDER for --cpu")
    given = parser.parse_args()
    journal_file = given.journal or given.folder / ("journal-cpu.jsonl" if given.cpu else "journal.jsonl")
    results = given.results or (given.folder if given.cpu else arms.ROOT / "benchmarks/results") / "step.json"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if given.arms:
            measure(given, journal_file)
    finally:
        runs = journal.read(journal_file)
        ratios = all_ratios(runs)
        if given.starts:
            print_starts(runs)
        print_report(runs, ratios)
        write_results(results, ratios)
