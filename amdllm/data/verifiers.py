"""Open a taskset of the verifiers library, if its tasks are a prompt and a reward for one response."""

import inspect
from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.envs.single_agent import SingleAgentEnv
from verifiers.v1.utils import loaders


def open_taskset(config: Mapping[str, Any]) -> Any:
    taskset = loaders.load_taskset(loaders.taskset_config_type(config["id"])(**config))
    kind = taskset.task_type()
    needs = {
        "its own Env": loaders.environment_class(config["id"]) is not SingleAgentEnv,
        "its own harness": loaders.default_harness_id(config["id"]) == config["id"],
        "tool servers": taskset.toolsets(taskset.config) or kind.toolsets(taskset.config.task),
        "a runtime": kind.NEEDS_CONTAINER or kind.setup is not vf.Task.setup or kind.finalize is not vf.Task.finalize,
    }
    if missing := [what for what, is_needed in needs.items() if is_needed]:
        raise ValueError(f"it needs {missing[0]}, which only verifiers' own runner provides")
    return taskset


def prompt_of(task: Any) -> list[dict[str, Any]]:
    runtimes = (inspect.signature(reward).parameters.get("runtime") for reward in task.hooks("reward"))
    if any(runtime and runtime.default is runtime.empty for runtime in runtimes):  # verifiers would skip that reward.
        raise ValueError("a reward needs a runtime, which only verifiers' own runner provides")
    if not (prompt := task.data.prompt):
        raise ValueError("a task has no prompt")
    system = [{"role": "system", "content": task.data.system_prompt}] if task.data.system_prompt else []
    if isinstance(prompt, str):
        return [*system, {"role": "user", "content": prompt}]
    return [*system, *(message.model_dump(mode="json", exclude_none=True) for message in prompt)]
