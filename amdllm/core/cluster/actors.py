"""A job's Ray actors: finding one that died, and reading the others' Python stacks."""

import faulthandler
import os
import signal
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from amdllm.core.cluster.nodes import ask_nodes, distinct_names
from amdllm.patches.ray import actors_of_this_job

DUMP_FILE, DUMP_WAIT_S = "amdllm-stacks", 1.0
SIGNAL = signal.SIGRTMIN + 7
STACKS_TIMEOUT_S = 20
ENDINGS = {
    "WORKER_DIED": "died",
    "NODE_DIED": "was lost with its node",
    "OUT_OF_MEMORY": "was ended by Ray, as its node was running low on memory",
}
ROLES = {
    "Controller": "The trainer",
    **dict.fromkeys(("WorkerDict", "RayTrainWorker"), "A training rank"),
    "RewardLoopWorker": "A reward worker",
    "AgentLoopWorkerTQ": "An agent worker",
    **dict.fromkeys(("Server", "vLLMHttpServer", "SGLangHttpServer"), "A rollout server"),
}


def offer_stacks() -> None:
    """On SIGNAL, dump this process's stacks to a deleted file. A process with that file open is safe to signal."""
    descriptor, path = tempfile.mkstemp(prefix=DUMP_FILE)  # conda's Python has no os.memfd_create.
    Path(path).unlink()
    faulthandler.register(SIGNAL, descriptor, all_threads=True)


def read_stacks(names: Mapping[int, str]) -> str:
    """The stacks of local processes, named by process id, and of their descendants, such as vLLM's engines."""
    labels, files = {}, {}
    for pid, name in names.items():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for member in (process, *process.children(recursive=True)):
                labels[member.pid] = f"{name}{'' if member is process else ', a child'}, {member.status()}"
    for pid in labels:
        with suppress(OSError, StopIteration):
            files[pid] = next(path for path in Path(f"/proc/{pid}/fd").iterdir() if _is_dump_file(path))
            os.kill(pid, SIGNAL)
    time.sleep(DUMP_WAIT_S)
    host = socket.gethostname()
    return "".join(f"--- {host}, process {pid}: {label}\n{_content(files.get(pid))}" for pid, label in labels.items())


def _is_dump_file(descriptor: Path) -> bool:
    with suppress(OSError):
        return DUMP_FILE in str(descriptor.readlink())
    return False


def _content(file: Path | None) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace") if file else ""
    return ""


def first_death() -> str | None:
    """Describe the job's first actor to die, if any has. Later deaths are often only its effects."""
    import ray

    if not (dead := [actor for actor in actors_of_this_job("DEAD") if actor.ending in ENDINGS]):
        return None
    actor = min(dead, key=lambda actor: actor.ended_at)
    host = distinct_names(ray.nodes()).get(actor.node_id, "a node")
    role = ROLES.get(actor.kind, f"The actor {actor.kind}")
    return f"{role} (process {actor.pid} on {host}) {ENDINGS[actor.ending]}."


def stacks_of_actors() -> str:
    by_node: dict[str, dict[int, str]] = defaultdict(dict)
    for actor in actors_of_this_job("ALIVE"):
        by_node[actor.node_id][actor.pid] = actor.kind
    names = {ray_id: f"Node {ray_id[:6]}" for ray_id in by_node}
    stacks, problems = ask_nodes(names, _stacks_on_this_node, dict(by_node), timeout_s=STACKS_TIMEOUT_S)
    return "".join([*(f"--- {problem.message}\n" for problem in problems), *stacks.values()])


def _stacks_on_this_node(by_node: dict[str, dict[int, str]]) -> str:
    import ray

    return read_stacks(by_node[ray.get_runtime_context().get_node_id()])
