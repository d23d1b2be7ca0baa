"""The reward function that verl is given. It scores in a pool, and turns a failure into a marked score."""

import asyncio
import pickle
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from amdllm.rewards.pool import ScorerPool, ScoringError
from amdllm.rewards.scorer import Result, Scorer
from amdllm.rewards.worker import Task

FAILURE = "scoring_failure"  # In every result: the cause of a failure, or an empty string.
PROMPT = "amdllm_prompt"  # The key of `extra_info` under which the prompt gets past verl's reward manager.
CONSTANTS = ("reward_router_address", "reward_model_tokenizer")

_pools: dict[str, ScorerPool] = {}
_making_pool = threading.Lock()
_waiters = ThreadPoolExecutor(max_workers=1024)  # Threads start only as calls are in flight.


@dataclass(frozen=True)
class Guard:
    """The settings of `score`, which reach it through verl's config."""

    scorer: Scorer
    timeout_s: float
    processes: int
    failed: Result  # What a failure scores and logs.
    is_async: bool = False

    def for_verl(self) -> dict[str, Any]:
        """A value for `reward.custom_reward_function`. Hex keeps OmegaConf from reading ${...} in a pattern."""
        name = "score_and_wait" if self.is_async else "score"
        return {"path": f"pkg://{__name__}", "name": name, "reward_kwargs": {"guard": pickle.dumps(self).hex()}}

    @staticmethod
    def from_verl(function: Mapping[str, Any]) -> "Guard | None":
        is_ours = function["path"] == f"pkg://{__name__}"
        return pickle.loads(bytes.fromhex(function["reward_kwargs"]["guard"])) if is_ours else None


def score(guard: str, **call: Any) -> Result:
    settings: Guard = pickle.loads(bytes.fromhex(guard))
    constants = {name: call.pop(name) for name in CONSTANTS if name in call}
    if PROMPT in (call.get("extra_info") or {}):
        call["extra_info"] = dict(call["extra_info"])
        call["prompt"] = call["extra_info"].pop(PROMPT)
    if settings.scorer.asks_model:  # amdllm calls the reward model, so the user's function need not take these.
        constants = {}
    with _making_pool:
        if guard not in _pools:
            _pools[guard] = ScorerPool(Task(settings.scorer, settings.timeout_s, constants), settings.processes)
    try:
        return _pools[guard].score(call) | {FAILURE: ""}
    except ScoringError as cause:
        print(f"The reward failed on a row of {call.get('data_source')}: {cause}", file=sys.stderr)
        return settings.failed | {FAILURE: str(cause)}


async def score_and_wait(**call: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_waiters, partial(score, **call))
