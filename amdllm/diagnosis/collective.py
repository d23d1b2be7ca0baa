"""A timed all-reduce over one actor for each GPU, placed and masked as verl's ranks are."""

import os
import socket
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from amdllm.diagnosis.checks import Examined
from amdllm.diagnosis.report import Check
from amdllm.hardware.masks import settle_masks_if_planned
from amdllm.hardware.node import Node
from amdllm.problems import error

GPU_BYTES, CPU_BYTES, ROUNDS = 2**28, 2**24, 5


@dataclass(frozen=True)
class Timing:
    seconds: float
    size_bytes: int
    is_right: bool


class Rank:
    def start(self, on_gpu: bool) -> str:
        """Returns what tells its device from every other."""
        settle_masks_if_planned(os.environ)
        import torch

        self.device = torch.device("cuda:0" if on_gpu else "cpu")
        properties: Any = torch.cuda.get_device_properties(0) if on_gpu else None
        place = (
            f"{properties.uuid} at {properties.pci_domain_id}:{properties.pci_bus_id}" if properties else os.getpid()
        )
        return f"{socket.gethostname()} {place}"

    def rendezvous(self) -> str:
        import ray

        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as probe:
            return f"tcp://{host}:{probe.getsockname()[1]}"

    def all_reduce(self, rendezvous: str, rank: int, ranks: int, timeout_s: float) -> Timing:
        import torch
        import torch.distributed as dist

        on_gpu = self.device.type == "cuda"
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group("nccl" if on_gpu else "gloo", rendezvous, timeout, world_size=ranks, rank=rank)
        values, seconds = torch.empty((GPU_BYTES if on_gpu else CPU_BYTES) // 4, device=self.device), []
        for _ in range(ROUNDS + 1):
            values.fill_(rank + 1)[0].item()  # Reading a value waits for the device.
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            seconds.append(time.perf_counter() - began)
        is_right = bool((values == ranks * (ranks + 1) // 2).all())
        return Timing(statistics.median(seconds[1:]), values.nbytes, is_right)


def all_reduce(examined: Examined, env: Mapping[str, str], timeout_s: float) -> Check:
    """Without GPUs, over one process on each node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    on_gpu = any(node.platform != "cpu" for node, _ in examined)
    hosts = _hosts([node for node, _ in examined if "torch" in node.versions], on_gpu)
    if not hosts:
        return Check("all-reduce", "not run: no node has torch" + (" and a free GPU" if on_gpu else ""))
    remote = ray.remote(num_cpus=0, num_gpus=int(on_gpu), runtime_env={"env_vars": dict(env)})(Rank)
    ranks = [
        remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n.ray_id, False)).remote() for n in hosts
    ]
    try:
        return _timed(ranks, hosts, on_gpu, timeout_s)
    except (_LateError, ray.exceptions.RayError) as cause:
        networks = "; ".join(
            f"{node.name} has {', '.join(found.interfaces)} and {found.collective_env or 'no NCCL_ variable'}"
            for node, found in examined
        )
        fix = f"set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that joins the nodes ({networks})"
        return Check("all-reduce", "failed", [error(f"The all-reduce failed: {_last_line(cause)}", fix=fix)])
    finally:
        for rank in ranks:
            ray.kill(rank)


class _LateError(Exception):
    pass


def _hosts(nodes: Sequence[Node], on_gpu: bool) -> list[Node]:
    if not on_gpu:
        return list(nodes)
    return [node for node in nodes if node.platform != "cpu" for _ in range(int(node.ray_gpus - node.busy_gpus))]


def _timed(ranks: list[Any], hosts: Sequence[Node], on_gpu: bool, timeout_s: float) -> Check:
    import ray

    def gather(calls: list[Any], doing: str) -> list[Any]:
        done, late = ray.wait(calls, num_returns=len(calls), timeout=timeout_s)
        ray.get(done)  # A rank that failed says more than those that wait for it.
        if late:
            names = dict.fromkeys(node.name for node, call in zip(hosts, calls, strict=True) if call in late)
            raise _LateError(
                f"{len(late)} of {len(calls)} ranks, on {', '.join(names)}, did not {doing} in {timeout_s:g} s."
            )
        return ray.get(calls)

    devices = gather([rank.start.remote(on_gpu) for rank in ranks], "start")
    if len(set(devices)) < len(devices):
        fix = "unset every RAY_EXPERIMENTAL_NOSET_ variable and GPU mask, and restart Ray"
        return Check(
            "all-reduce", "not run", [error(f"Two ranks got the same GPU: {max(devices, key=devices.count)}.", fix=fix)]
        )
    folder = os.environ.get("AMDLLM_RENDEZVOUS_DIR")  # An embedded Ray's. torch's TCP store listens on every interface.
    rendezvous = f"file://{folder}/doctor" if folder else ray.get(ranks[0].rendezvous.remote(), timeout=timeout_s)
    calls = [rank.all_reduce.remote(rendezvous, number, len(ranks), 2 * timeout_s) for number, rank in enumerate(ranks)]
    timings = gather(calls, "finish")
    size, seconds, count = timings[0].size_bytes, max(timing.seconds for timing in timings), len(ranks)
    found = (
        f"{size >> 20} MiB over {count} {'GPU' if on_gpu else 'CPU'} rank{'s' * (count > 1)} in {seconds * 1e3:.1f} ms"
    )
    found += f", a bus bandwidth of {2 * (count - 1) / count * size / seconds / 1e9:.1f} GB/s" * (count > 1)
    wrong = error("The all-reduce gave a wrong sum.", fix="do not train on these nodes; have their links tested")
    return Check("all-reduce", found, [] if all(timing.is_right for timing in timings) else [wrong])


def _last_line(cause: Exception) -> str:
    return str(getattr(cause, "cause", None) or cause).strip().splitlines()[-1]
