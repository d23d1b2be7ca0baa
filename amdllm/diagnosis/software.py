"""The packages on each node: their versions, and whether they load."""

import shlex
from collections.abc import Iterator, Sequence

from amdllm.diagnosis.examination import Examined
from amdllm.diagnosis.locks import Lock
from amdllm.diagnosis.report import Check
from amdllm.hardware.node import Node
from amdllm.planning.software import TESTED, disagreements, software_problems
from amdllm.problems import Problem, counted, error, warning

GPU_LIBRARIES = ("aiter", "flashinfer", "sglang")


def check_versions(nodes: Sequence[Node]) -> Check:
    problems = list(disagreements(nodes))
    for node in nodes:
        problems += software_problems([node], node.platform, needed=(), tested=TESTED)
        if missing := _missing_for_training(node):
            message = f"{node.name} cannot train without {', '.join(missing)}."
            problems.append(warning(message, fix="install it there (docs/install.md)"))
    fullest = max(nodes, key=lambda node: len(node.versions))
    found = ", ".join(f"{package} {version}" for package, version in fullest.versions.items())
    return Check("versions", found, list(dict.fromkeys(problems)))


def _missing_for_training(node: Node) -> list[str]:
    if node.ray_id and not node.ray_gpus:
        return []
    engine = [] if node.platform == "cpu" or "sglang" in node.versions else ["vllm"]
    return [package for package in ("torch", "verl", *engine) if package not in node.versions]


def check_libraries(examined: Examined) -> Check:
    # A head without a GPU often has the workers' image, whose libraries need one to load.
    judged = [(node, found) for node, found in examined if node.platform != "cpu"] or examined
    loaded, problems = {}, list[Problem]()
    for node, found in judged:
        for package, probe in found.probes.items():
            if package in GPU_LIBRARIES and probe.works:
                loaded[package] = f"{package} {probe.said}"
            elif package in GPU_LIBRARIES:
                message = f"{package} is installed on {node.name}, and does not load: {probe.said}"
                problems.append(error(message, fix="install the build for this GPU and torch, or remove it"))
        problems += _lock_problems(node, found.locks)
    return Check("libraries", ", ".join(loaded.values()) or "none of aiter, FlashInfer and SGLang loaded", problems)


def _lock_problems(node: Node, locks: Sequence[Lock]) -> Iterator[Problem]:
    what = f"{counted(len(locks), 'build lock')} that no process there holds"
    fix = f"while no job uses that cache: rm {shlex.join(lock.path for lock in locks)}"
    if any(lock.blocks for lock in locks):
        yield error(f"On {node.name}, aiter would wait for ever: it has {what}.", fix=fix)
    elif locks:
        yield warning(f"On {node.name}, aiter has {what}, and may wait for ever.", fix=fix)
