"""Send a group's responses to one rollout replica, where that prefills and stores their prompt once.

verl spreads a group over the replicas, which balances long responses better. The limits below are where
benchmarks/replica_balance.py finds that keeping a group together starts to pay.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from cachetools import LRUCache
from omegaconf import DictConfig

from amdllm.patches.verl_workers import GENERATE

MIN_PROMPT_TO_RESPONSE, MIN_GROUPS_PER_REPLICA = 3, 16
MAX_SESSIONS = 10_000  # As many as verl's load balancer remembers.
RECENT_RESPONSES = 256  # The span of the moving average.


def may_keep_groups_together(config: DictConfig, replicas: int) -> bool:
    rollout = config.actor_rollout_ref.rollout
    has_own_routing = rollout.get("router_config_path") or rollout.get("full_determinism")
    is_balanced = config.data.train_batch_size >= MIN_GROUPS_PER_REPLICA * replicas
    return replicas > 1 and is_balanced and rollout.enable_prefix_caching and not has_own_routing


def keep_groups_together(agent_worker: Any) -> None:
    client = agent_worker.llm_client
    GENERATE.set(GroupAffinity(GENERATE.get(client), agent_worker.rollout_config.response_length), client)


class GroupAffinity:
    """A client's `generate`. verl keeps each request id on one replica, so siblings borrow the first one's id."""

    def __init__(self, generate: Callable[..., Awaitable[Any]], max_response_tokens: int) -> None:
        self._generate = generate
        self._mean_tokens, self._responses = float(max_response_tokens), 0
        self._first_ids: dict[tuple[int, ...], str] = {}  # By prompt, while that first response is being generated.
        self._borrowed_ids = LRUCache[str, str](MAX_SESSIONS)  # A response's later turns go to the same replica.

    async def __call__(self, request_id: str, *, prompt_ids: list[int], **arguments: Any) -> Any:
        prompt = tuple(prompt_ids)
        if request_id not in self._borrowed_ids and len(prompt) >= MIN_PROMPT_TO_RESPONSE * self._mean_tokens:
            self._borrowed_ids[request_id] = self._first_ids.setdefault(prompt, request_id)
        try:
            output = await self._generate(
                self._borrowed_ids.get(request_id, request_id), prompt_ids=prompt_ids, **arguments
            )
        finally:
            if self._first_ids.get(prompt) == request_id:
                del self._first_ids[prompt]
        self._responses += 1
        self._mean_tokens += (len(output.token_ids) - self._mean_tokens) / min(self._responses, RECENT_RESPONSES)
        return output
