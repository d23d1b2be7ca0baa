"""Put a task or an actor on one node, and on no other."""

from typing import Any


def pinned_to(ray_id: str | None) -> Any:
    """A value for Ray's `scheduling_strategy`."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(ray_id, soft=False)
