"""Take the waiting out of a step: verl's poll for answers, and its garbage collections."""

from typing import Any

import ray

from amdllm.config.tuned_path import is_wanted
from amdllm.training.quick.heap import freeze_heap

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

        def on_step_end(self) -> None:
            """The first step imports and compiles much that stays."""
            if self.is_first_step:
                self.is_first_step = False
                agents = getattr(self.agent_loop_manager, "agent_loop_workers", ())
                self.freeze_heaps([*self.actor_rollout_wg.workers, *agents, *(self.get_reward_handles() or ())])
            super().on_step_end()

        def freeze_heaps(self, actors: list[Any]) -> None:
            calls = [actor.__ray_call__.remote(freeze_heap) for actor in actors]
            freeze_heap()
            ray.get(calls)

    return SteppingQuickly
