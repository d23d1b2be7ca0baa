"""Get a response's prompt and its episode's result to the scorer. verl's reward managers pass on only `extra_info`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from amdllm.patches.verl_workers import before_scoring
from amdllm.rewards.guard import PROMPT
from amdllm.rewards.scorer import EPISODE


def extend_reward_inputs(reward_workers: Sequence[Any]) -> None:
    ray.get([worker.__ray_call__.remote(before_scoring, _extend) for worker in reward_workers])


def _extend(data: Any) -> None:
    columns, extended = data.non_tensor_batch, np.empty(len(data), dtype=object)
    for place in range(len(data)):
        row = {name: values[place] for name, values in columns.items()}
        added = {PROMPT: [_without_media(message) for message in row.get("raw_prompt", ())]}
        added |= {name: value for name, value in (row.get("tool_extra_fields") or {}).items() if name == EPISODE}
        extended[place] = (row.get("extra_info") or {}) | added
    columns["extra_info"] = extended


def _without_media(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message with only the type of each image, video or sound, which are too large to send with every response."""
    if not isinstance(content := message.get("content"), list):
        return dict(message)
    return {**message, "content": [part if part["type"] == "text" else {"type": part["type"]} for part in content]}
