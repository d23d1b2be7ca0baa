"""`tuned_path.quick_steps`: cut the time for which the GPU waits on the host in a step.

That time goes to verl's poll for responses, its garbage collections, its work for each sample, and columns that no
rank reads.
"""

import pickle
import threading
from collections.abc import Awaitable, Callable, Mapping
from datetime import date
from functools import lru_cache, wraps
from typing import Any

import hydra
import ray
from tensordict import TensorDict
from transfer_queue import BatchMeta

from amdllm.patches.transfer_queue import cache_core_count, storage_units
from amdllm.patches.transformers import CHAT_TEMPLATE
from amdllm.patches.verl_trainer import set_poll_interval
from amdllm.patches.verl_workers import around_fetching, create_agent_loops_with
from amdllm.rl.config import is_wanted
from amdllm.rl.fast.affinity import keep_groups_together, may_keep_groups_together
from amdllm.rl.fast.columns import speed_up_columns
from amdllm.rl.fast.heap import freeze_heap
from amdllm.rl.fast.shared_prompts import MEDIA

MAX_CACHED_CHATS = 256  # A prompt's samples come one after the other.
_locate = lru_cache(hydra.utils.get_object)
# Tensors that only the controller reads.
CONTROLLER_ONLY = {
    "rm_scores", "token_level_scores", "token_level_rewards", "rollout_log_probs", "log_probs", "entropy",
}  # fmt: skip
SAMPLER_POLL_S = 0.05


def speed_up_agent(worker: Any) -> None:
    create_agent_loops_with(instantiate_directly)
    cache_core_count()
    if (tokenizer := getattr(worker, "tokenizer", None)) is not None:
        kind = type(tokenizer)
        CHAT_TEMPLATE.set(cached_template(CHAT_TEMPLATE.get(kind)), kind)


def instantiate_directly(config: Mapping[str, Any], **arguments: Any) -> Any:
    """Hydra's `instantiate`, but a config that only names a class skips the merge of its arguments into a config."""
    if set(config) - {"name"} != {"_target_"}:
        return hydra.utils.instantiate(config, **arguments)
    name = {"name": config["name"]} if "name" in config else {}
    return _locate(config["_target_"])(**name | arguments)


def cached_template(apply_template: Callable[..., Any]) -> Callable[..., Any]:
    """`apply_chat_template` with a cache of recent chats. Each caller gets its own copy of the result."""
    lock, cache = threading.Lock(), dict[tuple, bytes]()

    @wraps(apply_template)
    def apply(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_plain([args, kwargs]):
            return apply_template(tokenizer, *args, **kwargs)
        key = id(tokenizer), repr([tokenizer.chat_template, args, kwargs]), date.today()  # Templates can give the date.
        with lock:
            cache[key] = pickled = cache.pop(key, None) or pickle.dumps(apply_template(tokenizer, *args, **kwargs))
            if len(cache) > MAX_CACHED_CHATS:
                del cache[next(iter(cache))]
        return pickle.loads(pickled)

    return apply


def _is_plain(value: Any) -> bool:
    """Whether `repr` identifies a value, so that it can be a cache key."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def speed_up_rank(_rank: Any = None) -> None:
    around_fetching(fetch_needed_columns)
    speed_up_columns()


async def fetch_needed_columns(fetch: Callable[[Any], Awaitable[TensorDict]], meta: Any) -> TensorDict:
    """Fetch only the columns that a rank reads. One of Python objects, such as text, costs more than the tensors."""
    if not isinstance(meta, BatchMeta):  # Keys alone, which say nothing of the columns.
        return await fetch(meta)
    tensors = (name for name, kind in meta.field_schema.items() if not kind.get("is_non_tensor"))
    batch = await fetch(meta.select_fields([name for name in tensors if name not in CONTROLLER_ONLY] + [MEDIA]))
    if MEDIA in batch and not any(batch.get(MEDIA).tolist()):
        del batch[MEDIA]
    return batch


def with_quick_steps(base: type) -> type:
    if not is_wanted("quick_steps"):
        return base

    class QuickSteps(base):
        is_first_step = True

        def on_init_end(self) -> None:
            """Freeze the heaps before the first weight sync, which verl surrounds with garbage collections."""
            set_poll_interval(self.replay_buffer, SAMPLER_POLL_S)
            self.freeze_heaps([*self.actor_rollout_wg.workers, *self.llm_server_manager.server_handles])
            super().on_init_end()

        def fit(self, agents: Any) -> None:
            workers, units = getattr(agents, "agent_loop_workers", ()), storage_units()
            ray.get([worker.__ray_call__.remote(speed_up_agent) for worker in workers])
            if may_keep_groups_together(self.config, len(self.llm_server_manager.server_handles)):
                ray.get([worker.__ray_call__.remote(keep_groups_together) for worker in workers])
            ray.get([unit.__ray_call__.remote(speed_up_columns) for unit in units])
            speed_up_columns()
            ray.get([rank.__ray_call__.remote(speed_up_rank) for rank in self.actor_rollout_wg.workers])
            self.freeze_heaps([*workers, *self.reward_loop_manager.reward_loop_workers, *units])
            super().fit(agents)

        def on_step_end(self) -> None:
            """Freeze the heaps again after step 1, which imports and compiles much that stays."""
            if self.is_first_step:
                self.is_first_step = False
                self.freeze_heaps(self.actor_rollout_wg.workers)
            super().on_step_end()

        def freeze_heaps(self, actors: list[Any]) -> None:
            calls = [actor.__ray_call__.remote(freeze_heap) for actor in actors]
            freeze_heap()
            ray.get(calls)

    return QuickSteps
