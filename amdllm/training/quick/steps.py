"""Take the waiting out of a step: verl's poll for answers, its garbage collections, and its work for each sample."""

from typing import Any

import ray

from amdllm.config.tuned_path import is_wanted
from amdllm.training.quick.agents import hasten_agent
from amdllm.training.quick.fetching import fetch_sparingly
from amdllm.training.quick.heap import freeze_heap
from amdllm.training.quick.internals import count_cores_once, storage_units

SAMPLER_POLL_S = 0.05  # verl's 2 s would be most of a small step.


def stepping_quickly(base: type) -> type:
    if not is_wanted("quick_steps"):
        return base

    class SteppingQuickly(base):
        is_first_step = True

        def on_init_end(self) -> None:
            """Before the first weights are sent, which verl surrounds with collections."""
            self.replay_buffer.poll_interval = SAMPLER_POLL_S
            self.freeze_heaps([*self.actor_rollout_wg.workers, *self.llm_server_manager.server_handles])
            super().on_init_end()

        def fit(self, agents: Any) -> None:
            workers, units = getattr(agents, "agent_loop_workers", ()), storage_units()
            ray.get([worker.__ray_call__.remote(hasten_agent) for worker in workers])
            ray.get([unit.__ray_call__.remote(count_cores_once) for unit in units])
            count_cores_once()
            ray.get([rank.__ray_call__.remote(fetch_sparingly) for rank in self.actor_rollout_wg.workers])
            self.freeze_heaps([*workers, *self.reward_loop_manager.reward_loop_workers, *units])
            super().fit(agents)

        def on_step_end(self) -> None:
            """The first step imports and compiles much that stays."""
            if self.is_first_step:
                self.is_first_step = False
                self.freeze_heaps(self.actor_rollout_wg.workers)
            super().on_step_end()

        def freeze_heaps(self, actors: list[Any]) -> None:
            calls = [actor.__ray_call__.remote(freeze_heap) for actor in actors]
            freeze_heap()
            ray.get(calls)

    return SteppingQuickly
