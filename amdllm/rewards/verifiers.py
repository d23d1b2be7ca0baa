"""Score a response with the rewards of its task in a verifiers taskset."""

import asyncio
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.graph import MessageNode
from verifiers.v1.trace import AgentInfo, TraceTask

from amdllm.data.verifiers import open_taskset, prompt_of

# The rewards are coroutines, and this thread may already be running a loop for another scorer.
_thread, _runner = ThreadPoolExecutor(1), asyncio.Runner()


def compute_score(solution_str: str, extra_info: Mapping[str, Any], **_: Any) -> dict[str, Any]:
    if "taskset" not in extra_info:
        raise LookupError("the row is not from a source such as verifiers:TASKSET")
    taskset = _taskset(extra_info["taskset"])
    kind = taskset.task_type()
    task = kind(kind.data_type().model_validate_json(extra_info["task"]), taskset.config.task)
    messages = [*prompt_of(task), {"role": "assistant", "content": solution_str}]
    nodes = [
        MessageNode(parent=place - 1 if place else None, message=message, sampled=place == len(messages) - 1)
        for place, message in enumerate(messages)
    ]
    trace = vf.Trace(
        task=TraceTask(type=kind.__name__, data=task.data), agent=AgentInfo(config=vf.AgentConfig()), nodes=nodes
    )
    _thread.submit(_runner.run, task.score(trace)).result()
    rewards = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {**trace.metrics, **rewards, "score": trace.reward}


@cache
def _taskset(config: str) -> Any:
    return open_taskset(json.loads(config))
