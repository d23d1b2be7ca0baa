"""Paths that mean the same in every worker as they did to the user."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amdllm.core.planning.draft import CRITIC_PATH, POLICY_PATH, ROLLOUT, TEACHER_PATH, Draft
from amdllm.core.planning.environment import job_runtime_env
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import refusal

FUNCTION_TOOLS, TOOL_CLASSES = f"{ROLLOUT}.multi_turn.function_tool_path", f"{ROLLOUT}.multi_turn.tool_config_path"
AGENT_CLASSES, REWARD = f"{ROLLOUT}.agent.agent_loop_config_path", "reward.custom_reward_function.path"
ENVIRONMENT = "environment.path"
CODE = (
    REWARD,
    ENVIRONMENT,
    FUNCTION_TOOLS,
    TOOL_CLASSES,
    AGENT_CLASSES,
    "data.custom_cls.path",
    "reward.reward_manager.module.path",
)
INPUTS = (
    POLICY_PATH,
    CRITIC_PATH,
    TEACHER_PATH,
    "data.train_files",
    "data.val_files",
    "trainer.resume_from_path",
    *CODE,
)
OUTPUTS = ("trainer.default_local_dir", "trainer.validation_data_dir", "trainer.rollout_data_dir")


def place_run(draft: Draft, name: str, shell: Mapping[str, str]) -> Path:
    """Set `run.dir` to an absolute path, by default runs/NAME-TIME, and return it."""
    named = draft["run.dir"] or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    run_dir = (_lasting_folder(shell) / expanded(named, "run.dir")).resolve()
    draft.config.run.dir = str(run_dir)
    return run_dir


def place_command_run(draft: Draft, command: str, shell: Mapping[str, str]) -> Path:
    """As `place_run`, with a default folder that is named after the command and any recipe."""
    return place_run(draft, f"{command}-{draft.job.name}".removesuffix("-run"), shell)


def resolve_paths(draft: Draft, resources: Resources, shell: Mapping[str, str]) -> None:
    """Expand ~, which verl does not, and make paths absolute for a running cluster, whose workers start elsewhere."""
    # A job's working directory is copied to every worker, so its files are found under their relative names.
    anchors_inputs = not resources.embedded and not _has_working_dir(shell)

    def resolve(key: str, text: Any) -> Any:
        if not isinstance(text, str) or "://" in text:
            return text
        path = expanded(text, key)
        if not path.is_absolute() and key in OUTPUTS and not resources.embedded:
            return str(_lasting_folder(shell) / path)
        if not path.is_absolute() and anchors_inputs and path.exists():
            return str(path.absolute())
        return str(path) if text.startswith("~") else text.rstrip("/") or text

    for key in (*INPUTS, *OUTPUTS):
        if (value := draft[key]) and draft.is_read(key):
            found = resolve(key, value) if isinstance(value, str | int | float) else [resolve(key, v) for v in value]
            draft.replace(key, found, "The same path, as every worker can find it.")


def expanded(text: str, key: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise refusal(f"{text} starts in the home folder of an unknown user.", key, fix="write ~/ for yours") from None


def _lasting_folder(shell: Mapping[str, str]) -> Path:
    """The base of relative output paths. A Ray job's working directory will not do, as Ray deletes it."""
    return Path.home() if _has_working_dir(shell) else Path.cwd()


def _has_working_dir(shell: Mapping[str, str]) -> bool:
    return bool(job_runtime_env(shell).get("working_dir"))
