"""Start one arm by its own command, and time its steps from outside."""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from amdllm.core.processes import ending_descendants
from benchmarks.device_memory import SAMPLE_EVERY_S, MemoryTrace, planned_memory
from benchmarks.step import arms, journal
from benchmarks.step.journal import Run, Step
from benchmarks.step.pace import Pace
from benchmarks.step.setting import Setting, digest
from benchmarks.step.timeline import Timeline

PHASES = ("gen", "old_log_prob", "ref", "adv", "update_actor", "update_weights")
LOG_LINES = 40


@dataclass(frozen=True)
class Arm:
    workload: str
    side: str
    argv: list[str]

    @property
    def name(self) -> str:
        return f"{self.workload}_{self.side}"

    @property
    def code(self) -> str:
        if self.side not in arms.OUR_SIDES:
            return ""
        files = sorted([*arms.ROOT.glob("amdllm/**/*.py"), *arms.ROOT.glob("conf/**/*.yaml")])
        return digest(*(file.read_bytes() for file in files))


def recorded_argv(setting: Setting, arm: Arm) -> list[str]:
    """An arm's overrides, without this machine's paths."""
    return [
        word.replace(f"={arms.HERE}/", "=benchmarks/step/").replace(f"={setting.folder}/", "=FOLDER/")
        for word in arm.argv
    ]


def caches_of(setting: Setting, arm: Arm) -> Path:
    side = "amdllm" if arm.side in arms.OUR_SIDES else "published" if arm.side == "published" else "best"
    return setting.folder / "caches" / f"{setting.machine.identity}-{side}"


def cache_state(setting: Setting, arm: Arm) -> str:
    if _mark(setting, arm).exists():
        return "warm"
    return "mixed" if any(caches_of(setting, arm).glob("filled-*")) else "cold"


def read_packages_once() -> None:
    """Or the first arm alone would wait for the disk and for bytecode."""
    modules = (
        "verl.trainer.ppo.v1",
        "verl.workers.engine_workers",
        "vllm.v1.worker.gpu_worker",
        "amdllm.rl.trainer",
    )
    with ending_descendants():
        readers = [subprocess.Popen([sys.executable, "-c", f"import {m}"], stderr=subprocess.DEVNULL) for m in modules]
        for reader in readers:
            reader.wait()


def run_arm(setting: Setting, arm: Arm, steps: int, journal_file: Path, command: str) -> None:
    """Ends the run after so many steps: what follows the last one is not measured."""
    caches, machine = cache_state(setting, arm), setting.machine
    if caches == "cold":  # A start that failed may have left some.
        shutil.rmtree(caches_of(setting, arm), ignore_errors=True)
    now, argv = datetime.now(UTC).isoformat(), recorded_argv(setting, arm)
    run = Run(now, arm.name, machine.identity, machine.hardware, caches, command, argv, arm.code)
    folder = setting.folder / "runs" / f"{arm.name}-{time.strftime('%m%d-%H%M%S')}"
    folder.mkdir(parents=True)
    print(f"{arm.name}: starting with {caches} caches. Log: {folder / 'log'}", flush=True)
    trace = None if setting.on_cpu else MemoryTrace()
    with ending_descendants():
        began, process = time.monotonic(), _start(setting, arm, folder)
        timeline, pace = Timeline(process.pid, began), Pace()
        for number, metrics in _logged_steps(process, folder, [pace, trace] if trace else [pace]):
            step = _step(number, time.monotonic() - began, metrics, trace, pace)
            if number == 1:
                step = replace(step, timeline=tuple(timeline.stop()))
            estimate = planned_memory(folder / "run") if arm.side in arms.OUR_SIDES else None
            journal.append(journal_file, replace(run, estimate=estimate), step)
            _mark(setting, arm).touch()
            phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in step.phases_s.items())
            print(
                f"{arm.name}: step {number} ended at {step.ended_s:.2f} s; {step.tokens} tokens; {phases}", flush=True
            )
            if number >= steps:
                break
    if trace:
        trace.wait_for_release()


def _start(setting: Setting, arm: Arm, folder: Path) -> subprocess.Popen:
    (caches := caches_of(setting, arm)).mkdir(parents=True, exist_ok=True)
    env = arms.environment(setting, arm.side, caches) | {"VERL_FILE_LOGGER_PATH": str(folder / "steps.jsonl")}
    module = ["amdllm.train", f"run.dir={folder / 'run'}"] if arm.side in arms.OUR_SIDES else ["verl.trainer.main_ppo"]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", *module, *arm.argv]
        return subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _logged_steps(
    process: subprocess.Popen, folder: Path, gauges: list[Pace | MemoryTrace]
) -> Iterator[tuple[int, dict]]:
    """As verl's file logger writes them, in every arm. A restart of amdllm empties the file."""
    logged, seen = folder / "steps.jsonl", 0
    while True:
        has_ended = process.poll() is not None
        lines = logged.read_text().split("\n")[:-1] if logged.exists() else []
        for line in lines[seen:]:
            entry = json.loads(line)
            yield entry["step"], entry["data"]
        if has_ended or len(lines) < seen:
            tail = "\n".join((folder / "log").read_text(errors="replace").splitlines()[-LOG_LINES:])
            raise SystemExit(f"{tail}\n\nThe run ended or restarted before its last step. Its log is {folder / 'log'}.")
        seen = len(lines)
        for gauge in gauges:
            gauge.sample()
        time.sleep(SAMPLE_EVERY_S)


def _step(number: int, ended_s: float, metrics: dict, trace: MemoryTrace | None, pace: Pace) -> Step:
    if (norm := metrics["actor/grad_norm"]) is None or not math.isfinite(norm):  # verl logs NaN as null.
        raise SystemExit(f"The gradient of step {number} is not finite, so verl has skipped the optimizer's step.")
    phases = {name: metrics[key] for name in PHASES if (key := f"timing_s/{name}") in metrics}
    tokens, reward = int(metrics["perf/total_num_tokens"]), metrics["critic/score/mean"]
    mfu, peak_gib = (metrics.get("perf/mfu/actor"), trace.peak_gib) if trace else (None, None)
    return Step(number, ended_s, tokens, reward, phases, mfu, peak_gib, loop_ms=pace.lap())


def _mark(setting: Setting, arm: Arm) -> Path:
    return caches_of(setting, arm) / f"filled-{digest(arm.argv, arm.code)}"
