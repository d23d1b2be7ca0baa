"""Log how many of a step's draft tokens the rollout accepted."""

from typing import Any

import ray

from amdllm.rl.fast.decoding.settings import Decoding


def with_draft_metrics(base: type) -> type:
    if not ((decoding := Decoding.here()) and decoding.speculates):
        return base

    class LoggingDrafts(base):
        def step(self, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            batch = super().step(metrics, *args, **kwargs)
            steps, drafted, accepted = self.take_draft_counts()
            if steps:
                metrics["rollout/draft_length"] = drafted / steps
                metrics["rollout/tokens_per_decode_step"] = 1 + accepted / steps
            if drafted:
                metrics["rollout/draft_acceptance"] = accepted / drafted
            return batch

        def on_validate_end(self) -> None:
            self.take_draft_counts()  # Validation samples in its own way.
            super().on_validate_end()

        def take_draft_counts(self) -> list[int]:
            """Of every replica that runs amdllm's server. Those on GPUs of their own have a second manager."""
            managers = filter(None, [self.llm_server_manager, getattr(self, "standalone_server_manager", None)])
            servers = [each for manager in managers for each in manager.server_handles]
            counts = ray.get(
                [each.take_draft_counts.remote() for each in servers if hasattr(each, "take_draft_counts")]
            )
            return [*map(sum, zip([0, 0, 0], *counts, strict=True))]

    return LoggingDrafts
