"""The run folder and shared memory."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from amdllm.cluster.sharing import blind_nodes
from amdllm.diagnosis.examination import Examined
from amdllm.diagnosis.report import Check
from amdllm.hardware.node import Node
from amdllm.problems import Refusal, counted, error, reading_fault, warning

SHARED_MEMORY_GIB_A_GPU = 1  # For RCCL's and vLLM's buffers. Docker's default is 64 MiB in all.


def check_run_folder(wanted: Path, nodes: Sequence[Node], timeout_s: float) -> Check:
    """In the nearest folder that exists, so that nothing is left behind."""
    folder = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    working = {node.ray_id: node.name for node in nodes if node.ray_id and (node.ray_gpus or node.ray_cpus)}
    fix = "--run-dir A_FOLDER_ON_SHARED_STORAGE, and the same for run.dir"
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"seen")
        blind = blind_nodes(folder, working, timeout_s) if working else []
        problems = [error(f"{', '.join(blind)} cannot read and write {folder}.", fix=fix)] if blind else []
    except OSError as cause:
        problems = [error(f"{folder} cannot be written: {reading_fault(cause)}.", fix=fix)]
    except Refusal as unanswered:
        problems = list(unanswered.problems)
    return Check("run folder", f"{folder}, tried from {counted(len(working) or 1, 'node')}", problems)


def check_shared_memory(examined: Examined) -> Check:
    problems = []
    for node, found in examined:
        free_gib, needed_gib = found.shared_memory_bytes / 2**30, SHARED_MEMORY_GIB_A_GPU * max(node.installed_gpus, 1)
        if free_gib < needed_gib:
            report = error if node.installed_gpus > 1 else warning
            message = f"/dev/shm on {node.name} has {free_gib:.2f} GiB free, and should have {needed_gib}."
            problems.append(report(message, fix="start the container with --shm-size=128g or --ipc=host"))
    least = min(found.shared_memory_bytes for _, found in examined)
    return Check("shared memory", f"at least {least / 2**30:.1f} GiB free", problems)
