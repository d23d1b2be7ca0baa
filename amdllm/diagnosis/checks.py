"""From what each node reported to a verdict."""

import shlex
from collections.abc import Iterator, Sequence

from amdllm.diagnosis.examination import Examination
from amdllm.diagnosis.report import Check
from amdllm.hardware import masks
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node
from amdllm.planning.layout import cpus_needed
from amdllm.planning.ray_start import mask_problems
from amdllm.planning.site import usable_gpus
from amdllm.planning.software import disagreements, software_problems
from amdllm.problems import Problem, Refusal, error, warning

Examined = Sequence[tuple[Node, Examination]]
SHARED_MEMORY_GIB_A_GPU = 1  # For RCCL's and vLLM's buffers. Docker's default is 64 MiB in all.
EXTRAS = ("aiter", "flashinfer", "sglang")


def versions(nodes: Sequence[Node]) -> Check:
    problems = list(disagreements(nodes))
    for node in nodes:
        problems += software_problems([node], node.platform, (), ("python", "verl", "ray", "vllm"))
        wanted = ("torch", "verl", "vllm") if node.platform != "cpu" else ("torch", "verl") if node.ray_gpus else ()
        if missing := [package for package in wanted if package not in node.versions]:
            message = f"{node.name} cannot train without {', '.join(missing)}."
            problems.append(warning(message, fix="install it there (docs/install.md)"))
    fullest = max(nodes, key=lambda node: len(node.versions))
    found = ", ".join(f"{package} {version}" for package, version in fullest.versions.items())
    return Check("versions", found, list(dict.fromkeys(problems)))


def devices(examined: Examined, is_cluster: bool) -> Check:
    found, problems = [], list[Problem]()
    for node, examination in examined:
        shown = " ".join(f"{name}={node.env[name]}" for name in masks.MASKS if name in node.env)
        found.append(
            f"{node.name}: {node.installed_gpus or 'no'} {node.platform if node.installed_gpus else ''} GPUs {shown}"
        )
        try:
            problems += _device_problems(node, examination, is_cluster)
        except Refusal as refused:
            problems += refused.problems
    return Check("devices", "; ".join(" ".join(text.split()) for text in found), problems)


def _device_problems(node: Node, examination: Examination, is_cluster: bool) -> Iterator[Problem]:
    if node.platform == "cpu":
        return
    allowed, probes = usable_gpus(node), examination.probes
    if is_cluster and family(node.platform) == "rocm":
        yield from mask_problems([node])
    if not allowed:
        yield error(f"The masks on {node.name} hide all of its GPUs.", fix="unset them")
    elif is_cluster and node.ray_gpus != allowed:
        report = warning if 0 < node.ray_gpus < allowed else error
        message = f"Ray counts {node.ray_gpus} GPUs on {node.name}, which has {allowed}."
        yield report(message, fix=f"restart that node with --num-gpus={allowed}")
    for package, expected in (("amdsmi", node.installed_gpus), ("torch", allowed)):
        probe = probes.get(package) if package == "torch" or family(node.platform) == "rocm" else None
        if probe and not (probe.works and probe.said.isdecimal() and int(probe.said) >= min(expected, allowed)):
            outcome = f"sees {probe.said} of the {expected} GPUs" if probe.works else f"fails ({probe.said})"
            fix = f"use a {package} built for this driver, in a container that was given the GPUs' device files"
            yield error(f"On {node.name}, {package} {outcome}.", fix=fix)


def placement(nodes: Sequence[Node], wanted_nodes: int | None, wanted_gpus: int | None) -> Check:
    """Of a running cluster. With no size asked for, of a job on all of its GPUs."""
    problems, hosts = [], [node for node in nodes if node.ray_gpus >= (wanted_gpus or 1)]
    if len(hosts) < (wanted_nodes or 1):
        counts = " + ".join(str(node.ray_gpus) for node in nodes)
        message = f"{wanted_nodes or 1} x {wanted_gpus or 1} GPUs can never be placed: the nodes have {counts}."
        problems.append(error(message, fix="ask for fewer, or add nodes"))
    short = [problem for node in hosts for problem in _shortage(node, wanted_gpus or node.ray_gpus)]
    if len(hosts) - len(short) < (wanted_nodes or len(hosts)):
        problems += short
    free = (
        f"{node.name}: {node.ray_gpus - node.busy_gpus:g} GPUs and {node.ray_cpus - node.busy_cpus:g} CPUs free"
        for node in nodes
    )
    return Check("placement", "; ".join(free), problems)


def _shortage(node: Node, gpus: int) -> Iterator[Problem]:
    needed = cpus_needed(gpus, storage_units=1)
    if node.ray_cpus < needed:
        message = f"For {gpus} GPUs verl needs {needed} of Ray's CPUs, and {node.name} has {node.ray_cpus}."
        yield error(message, fix=f"restart that node with --num-cpus={needed}")
    elif node.ray_cpus - node.busy_cpus < needed or node.ray_gpus - node.busy_gpus < gpus:
        message = f"Other jobs hold {node.busy_gpus:g} GPUs and {node.busy_cpus:g} CPUs of {node.name}."
        yield warning(message, fix="wait for them to end")


def shared_memory(examined: Examined) -> Check:
    problems = []
    for node, examination in examined:
        if (free := examination.shared_memory_bytes / 2**30) < (
            needed := SHARED_MEMORY_GIB_A_GPU * max(node.installed_gpus, 1)
        ):
            report = error if node.installed_gpus > 1 else warning
            message = f"/dev/shm on {node.name} has {free:.2f} GiB free, and should have {needed}."
            problems.append(report(message, fix="start the container with --shm-size=128g or --ipc=host"))
    least = min(examination.shared_memory_bytes for _, examination in examined)
    return Check("shared memory", f"at least {least / 2**30:.1f} GiB free", problems)


def extras(examined: Examined) -> Check:
    found, problems = {}, []
    for node, examination in examined:
        for package in examination.probes.keys() & EXTRAS:
            if (probe := examination.probes[package]).works:
                found[package] = probe.said
            else:
                message = f"{package} is installed on {node.name}, and does not load: {probe.said}"
                problems.append(error(message, fix="install the build for this ROCm and torch, or remove it"))
        if locks := examination.stale_locks:
            message = f"On {node.name}, aiter would wait for ever on {len(locks)} build locks whose owners are gone."
            problems.append(error(message, fix=f"with no job running there: rm {shlex.join(locks)}"))
    listed = ", ".join(f"{package} {said}" for package, said in sorted(found.items()))
    return Check("libraries", listed or "none of aiter, FlashInfer and SGLang loaded", problems)
