"""The table of commands. `amdllm --help` reads it, so it imports only the standard library.

To add a command, put its work in a folder of its own, write `amdllm/NAME.py` with a `main`, and add a line here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

RowShape = Literal["problems", "demonstrations", "preferences", "responses"]


@dataclass(frozen=True)
class Command:
    summary: str
    sections: Mapping[str, str] = field(default_factory=dict)  # The config sections that it adds, and their classes.
    takes_flags: bool = False  # In place of key=value overrides. Its module then has `read_flags(argv)`.
    can_sweep: bool = False  # It takes --multirun.
    can_launch: bool = False  # It is a value of launcher.command.
    trains_on: RowShape | None = None  # The rows that it reads, if it trains a model.
    step_unit: str | None = None  # What `step` counts in its run folder.


COMMANDS = {
    "train": Command(
        "PPO, GRPO and verl's other algorithms",
        {
            "tuned_path": "amdllm.rl.config:TunedPath",
            "scoring": "amdllm.rewards.config:Scoring",
            "judge": "amdllm.rewards.config:Judge",
            "sandbox": "amdllm.rewards.config:Sandbox",
            "environment": "amdllm.environments.config:EnvironmentKeys",
            "saved_rollouts": "amdllm.rl.config:SavedRollouts",
            "sweep": "amdllm.sweeping.config:Sweep",
        },
        can_sweep=True,
        can_launch=True,
        trains_on="problems",
        step_unit="step",
    ),
    "plan": Command("what `train` would check and derive, without starting Ray", can_sweep=True, can_launch=True),
    "sft": Command(
        "supervised fine-tuning on demonstrations",
        {"fit": "amdllm.supervised.config:Fit"},
        can_sweep=True,
        can_launch=True,
        trains_on="demonstrations",
        step_unit="step",
    ),
    "reward_model": Command(
        "train a reward model on preference pairs",
        can_sweep=True,
        can_launch=True,
        trains_on="preferences",
        step_unit="step",
    ),
    "dpo": Command(
        "direct preference optimisation on pairs",
        can_sweep=True,
        can_launch=True,
        trains_on="preferences",
        step_unit="step",
    ),
    "score": Command("score saved responses, without a model", takes_flags=True),
    "prepare": Command(
        "show or write a dataset's rows as training will see them",
        {"prepare": "amdllm.data.config:Prepare"},
        takes_flags=True,
    ),
    "doctor": Command(
        "check every node: versions, GPUs, shared storage, a timed all-reduce", takes_flags=True, can_launch=True
    ),
    "tune": Command(
        "find the best kernels for a model's experts or dense GEMMs",
        {"tune": "amdllm.tuning.config:Tune"},
        can_launch=True,
        step_unit="trial",
    ),
    "shapes": Command("rank the GEMM shapes in logs, or those of a model", takes_flags=True),
    "verify": Command("prove from a log that a tuned file was loaded", takes_flags=True),
    "ab": Command(
        "compare vLLM's throughput with and without tuned files",
        {"ab": "amdllm.tuning.config:Ab"},
        can_launch=True,
        step_unit="engine start",
    ),
    "serve": Command(
        "an OpenAI-compatible endpoint that scales with its load",
        {"serve": "amdllm.serving.config:Serve"},
        can_launch=True,
    ),
    "evaluate": Command("accuracy and pass@k with intervals, for a run beside its base model", takes_flags=True),
    "runs": Command("list runs, with their status, step and score", takes_flags=True),
    "rollouts": Command("the responses that a run trained on, with their rewards", takes_flags=True),
    "report": Command("one HTML page that shows what happened in runs", takes_flags=True),
    "export": Command("a run's model, with files for deploying it", takes_flags=True),
    "launch": Command("run a command on a Ray cluster, through SkyPilot or under Slurm"),
}

# A run folder's `kind` is the name of the command that wrote it.
TRAINING_KINDS = tuple(name for name, command in COMMANDS.items() if command.trains_on)
STEP_UNITS = {name: command.step_unit for name, command in COMMANDS.items() if command.step_unit}


def config_sections() -> dict[str, str]:
    """The name of each config section that a command adds, and its class as `module:Class`."""
    return {name: path for command in COMMANDS.values() for name, path in command.sections.items()}
