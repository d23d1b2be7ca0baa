"""Stock verl's replay buffer, polling for finished responses as often as amdllm's does."""

from typing import Any

from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer


class ShortPoll(ReplayBuffer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(poll_interval=0.05, **arguments)
