"""Run every check, on this machine or on the nodes of a cluster."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from amdllm.cluster.connection import cluster_address, embedded, joined
from amdllm.cluster.sharing import blind_nodes
from amdllm.cluster.survey import on_nodes, probe_nodes
from amdllm.config.workarounds import load_workarounds
from amdllm.diagnosis import checks
from amdllm.diagnosis.collective import all_reduce
from amdllm.diagnosis.examination import examine
from amdllm.diagnosis.report import Check
from amdllm.hardware import masks
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node, probe
from amdllm.planning.layout import cpus_needed
from amdllm.planning.site import usable_gpus
from amdllm.problems import error, reading_fault

MASK_WORKAROUNDS = ("gpu_masks", "ray_sets_masks")


@dataclass(frozen=True)
class Request:
    address: str | None
    run_dir: Path
    nodes: int | None
    gpus_per_node: int | None
    timeout_s: float


def diagnose(request: Request) -> Iterator[Check]:
    config = OmegaConf.create({"cluster": {"address": request.address}, "ray_kwargs": {"ray_init": {}}})
    address = cluster_address(config)
    yield from _cluster(address, config, request) if address else _this_machine(config, request)


def _cluster(address: str, config: DictConfig, request: Request) -> Iterator[Check]:
    with joined(address, config):
        nodes = probe_nodes(needed=None)
        yield checks.versions(nodes)
        yield checks.placement(nodes, request.nodes, request.gpus_per_node)
        yield _run_folder(request, nodes)
        examined = list(
            zip(nodes, on_nodes([str(node.ray_id) for node in nodes], examine, request.timeout_s), strict=True)
        )
        yield checks.devices(examined, is_cluster=True)
        yield checks.shared_memory(examined)
        yield checks.extras(examined)
        yield all_reduce(examined, _rank_env(nodes), request.timeout_s)


def _this_machine(config: DictConfig, request: Request) -> Iterator[Check]:
    node = probe()
    yield checks.versions([node])
    yield _run_folder(request, [])
    examination = examine(request.timeout_s)
    yield (devices := checks.devices([(node, examination)], is_cluster=False))
    yield checks.shared_memory([(node, examination)])
    yield checks.extras([(node, examination)])
    if devices.status == "error":
        yield Check("all-reduce", "not run, for the faults above")
        return
    gpus = usable_gpus(node) if node.platform != "cpu" else 0
    if gpus or request.nodes or request.gpus_per_node:  # An embedded Ray is given the CPUs that verl needs.
        as_started = replace(node, ray_gpus=gpus, ray_cpus=max(node.cores, cpus_needed(gpus, 1)))
        yield checks.placement([as_started], request.nodes, request.gpus_per_node)
    with embedded(
        config, masks.masks_for_ray(node.env, node.installed_gpus) if family(node.platform) == "rocm" else {}
    ):
        (started,) = probe_nodes(needed=None)
        if started.ray_gpus < gpus:
            problem = error(
                f"Ray finds {started.ray_gpus} of the {gpus} GPUs.", fix="install amdsmi, or the driver's tools"
            )
            yield Check("all-reduce", "not run", [problem])
        else:
            yield all_reduce([(started, examination)], _rank_env([node]), request.timeout_s)


def _rank_env(nodes: list[Node]) -> dict[str, str]:
    """As `train` would treat the masks."""
    on_rocm = any(family(node.platform) == "rocm" for node in nodes)
    entries = [entry for entry in load_workarounds() if entry.name in MASK_WORKAROUNDS and on_rocm]
    return {name: value for entry in entries for name, value in (entry.env | entry.force_env).items()}


def _run_folder(request: Request, nodes: list[Node]) -> Check:
    """In the nearest folder that exists, so that nothing is left behind."""
    wanted = request.run_dir.expanduser().absolute()
    folder = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    fix = "--run-dir A_FOLDER_ON_SHARED_STORAGE, and the same for run.dir"
    try:
        blind = blind_nodes(folder, {str(node.ray_id): node.name for node in nodes})
    except OSError as cause:
        return Check(
            "run folder", str(wanted), [error(f"{folder} cannot be written: {reading_fault(cause)}.", fix=fix)]
        )
    problems = [error(f"{', '.join(blind)} cannot read and write {folder}.", fix=fix)] if blind else []
    return Check("run folder", f"{folder}, tried from {len(nodes) or 1} node{'s' * (len(nodes) > 1)}", problems)
