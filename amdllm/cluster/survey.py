"""Ask the nodes that a job would run on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from amdllm.cluster.connection import cluster_address, joined
from amdllm.cluster.internals import free_resources
from amdllm.hardware.node import Node, probe
from amdllm.problems import refusal

PROBE_TIMEOUT_S = 120


@contextmanager
def survey(config: DictConfig) -> Iterator[list[Node]]:
    """This machine, or the GPU nodes of the job's cluster, which then stays joined for the block."""
    if address := cluster_address(config):
        with joined(address, config):
            yield probe_nodes(needed="GPU")
    else:
        yield [probe()]


def on_nodes(ray_ids: Sequence[str], function: Callable[..., Any], *args: Any, timeout_s: float | None = None) -> list:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Ray can be set to blank the GPU masks of a task that asks for no GPU.
    as_the_node_started = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    task = ray.remote(num_cpus=0, runtime_env=as_the_node_started)(function)
    placements = [NodeAffinitySchedulingStrategy(ray_id, soft=False) for ray_id in ray_ids]
    return ray.get([task.options(scheduling_strategy=at).remote(*args) for at in placements], timeout=timeout_s)


def probe_nodes(needed: str | None) -> list[Node]:
    """The joined cluster's nodes: those with the `needed` resource, or all."""
    import ray

    members = [node for node in ray.nodes() if node["Alive"] and (not needed or node["Resources"].get(needed, 0) >= 1)]
    free = free_resources()

    def busy(member: dict[str, Any], resource: str) -> float:
        total = member["Resources"]
        return total.get(resource, 0) - free.get(member["NodeID"], total).get(resource, 0)

    try:
        nodes = on_nodes([member["NodeID"] for member in members], probe, timeout_s=PROBE_TIMEOUT_S)
    except ray.exceptions.RayError as cause:
        message = f"The cluster's nodes cannot run amdllm: {str(cause).strip().splitlines()[-1]}"
        raise refusal(message, "cluster.address", fix="install amdllm on every node") from None
    return [
        replace(
            node,
            ray_id=member["NodeID"],
            ray_gpus=int(member["Resources"].get("GPU", 0)),
            ray_cpus=int(member["Resources"].get("CPU", 0)),
            busy_gpus=busy(member, "GPU"),
            busy_cpus=busy(member, "CPU"),
        )
        for node, member in zip(nodes, members, strict=True)
    ]
