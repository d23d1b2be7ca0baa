"""Whether the driver, the masks, Ray, amdsmi and torch agree on each node's GPUs."""

from collections.abc import Iterator, Mapping, Sequence

from amdllm.diagnosis.examination import Examined
from amdllm.diagnosis.probes import Probe
from amdllm.diagnosis.report import Check
from amdllm.hardware.devices import family
from amdllm.hardware.masks import MASKS
from amdllm.hardware.node import Node
from amdllm.planning.ray_start import mask_problems
from amdllm.planning.site import usable_gpus
from amdllm.problems import Problem, Refusal, counted, error, warning

GIVE_DEVICES = "for AMD GPUs, give the container /dev/kfd and /dev/dri, and its user the video and render groups"


def check_devices(examined: Examined) -> Check:
    nodes = [node for node, _ in examined]
    problems = list(_across_nodes(nodes))
    for node, found in examined:
        try:
            problems += _on_node(node, found.probes)
        except Refusal as refused:  # Its masks make no sense.
            problems += refused.problems
    return Check("devices", "; ".join(map(_describe, nodes)), problems)


def _describe(node: Node) -> str:
    gpus = counted(node.installed_gpus, f"{node.platform} GPU") if node.installed_gpus else "no GPU"
    masks = [f"{name}={node.env[name]}" for name in MASKS if name in node.env]
    return ", ".join([f"{node.name}: {gpus}", *masks])


def _across_nodes(nodes: Sequence[Node]) -> Iterator[Problem]:
    platforms = sorted({node.platform for node in nodes} - {"cpu"})
    if not platforms:
        yield warning("No GPU is in reach, so only the CPU recipes can run.", fix=GIVE_DEVICES)
        return
    if len(platforms) > 1:
        report = error if len(set(map(family, platforms))) > 1 else warning
        yield report(f"The cluster mixes {' and '.join(platforms)} GPUs.", fix="use a cluster of one kind")
    for node in nodes:
        if node.platform == "cpu" and node.ray_gpus:
            message = f"Ray counts {counted(node.ray_gpus, 'GPU')} on {node.name}, where none is in reach."
            yield error(message, fix=GIVE_DEVICES)


def _on_node(node: Node, probes: Mapping[str, Probe]) -> Iterator[Problem]:
    allowed = usable_gpus(node) if node.installed_gpus else 0
    is_amd = family(node.platform) == "rocm"
    if node.ray_id and is_amd:
        yield from mask_problems([node])
    if node.installed_gpus and not allowed:
        yield error(f"The masks on {node.name} hide all of its GPUs.", fix="unset them")
    elif node.installed_gpus and node.ray_id and node.ray_gpus != allowed:
        report = warning if 0 < node.ray_gpus < allowed else error
        message = f"Ray counts {counted(node.ray_gpus, 'GPU')} on {node.name}, which has {allowed}."
        yield report(message, fix=f"restart that node with --num-gpus={allowed}")
    for package in ("amdsmi", "torch") if is_amd else ("torch",):
        if package in probes:
            yield from _sees_gpus(node, package, probes[package], allowed)


def _sees_gpus(node: Node, package: str, probe: Probe, allowed: int) -> Iterator[Problem]:
    fix = f"install the {package} that is built for this machine's driver"
    if not probe.works:
        yield error(f"On {node.name}, {package} fails: {probe.said}", fix=fix)
    elif int(probe.said) < allowed:
        message = f"On {node.name}, {package} sees {probe.said} of {counted(allowed, 'GPU')}."
        yield error(message, fix=f"{fix}; {GIVE_DEVICES}")
