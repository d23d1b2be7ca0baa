"""Whether Ray can place verl's ranks. verl checks only the total of GPUs, and waits for the rest without a limit."""

from collections.abc import Sequence

from amdllm.diagnosis.report import Check
from amdllm.hardware.node import Node
from amdllm.planning.layout import cpus_needed
from amdllm.problems import Problem, counted, error, warning


def check_placement(nodes: Sequence[Node], wanted_nodes: int | None, wanted_gpus: int | None) -> Check:
    """What is not asked for is all there is: every node with enough GPUs, and every GPU of a node."""
    return Check("placement", "; ".join(map(_describe, nodes)), _obstacles(nodes, wanted_nodes, wanted_gpus))


def _describe(node: Node) -> str:
    gpus, cpus = node.ray_gpus - node.busy_gpus, node.ray_cpus - node.busy_cpus
    return f"{node.name}: {gpus:g} of {node.ray_gpus} GPUs and {cpus:g} of {node.ray_cpus} CPUs free"


def _obstacles(nodes: Sequence[Node], wanted_nodes: int | None, wanted_gpus: int | None) -> list[Problem]:
    hosts = [node for node in nodes if node.ray_gpus >= (wanted_gpus or 1)]
    wanted = wanted_nodes or len(hosts) or 1
    if len(hosts) < wanted:
        counts = " + ".join(str(node.ray_gpus) for node in nodes)
        message = f"{wanted} x {wanted_gpus or 1} GPUs can never be placed: the nodes have {counts}."
        return [error(message, fix="ask for fewer, or add nodes with GPUs")]
    shortages = [problem for node in hosts if (problem := _shortage(node, wanted_gpus or node.ray_gpus))]
    lasting = [problem for problem in shortages if problem.severity == "error"]
    if len(hosts) - len(lasting) < wanted:
        return lasting
    if len(hosts) - len(shortages) < wanted:
        return [problem for problem in shortages if problem not in lasting]
    return []


def _shortage(node: Node, gpus: int) -> Problem | None:
    needed = cpus_needed(gpus, storage_units=1)
    if node.ray_cpus < needed:
        message = f"For {counted(gpus, 'GPU')} verl needs {needed} of Ray's CPUs, and {node.name} has {node.ray_cpus}."
        return error(message, fix=f"restart that node with --num-cpus={needed}")
    if node.ray_cpus - node.busy_cpus < needed or node.ray_gpus - node.busy_gpus < gpus:
        message = f"Other jobs hold {node.busy_gpus:g} of the GPUs and {node.busy_cpus:g} of the CPUs on {node.name}."
        return warning(message, fix="wait for them to end")
    return None
