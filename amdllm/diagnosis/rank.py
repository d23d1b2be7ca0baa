"""One actor of the timed all-reduce."""

import os
import socket
import statistics
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from amdllm.cluster.connection import meeting_file
from amdllm.hardware.masks import settle_masks_if_planned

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
        if not on_gpu:
            return os.urandom(8).hex()
        gpu: Any = torch.cuda.get_device_properties(0)
        return f"{gpu.uuid} at {gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x} on {socket.gethostname()}"

    def rendezvous(self) -> str:
        import ray

        if url := meeting_file("doctor"):
            return url
        host = ray.util.get_node_ip_address()
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        with socket.create_server((host, 0), family=family) as free:
            return f"tcp://{shown}:{free.getsockname()[1]}"

    def all_reduce(self, rendezvous: str, rank: int, ranks: int, timeout_s: float) -> Timing:
        import torch
        import torch.distributed as dist

        backend, size_bytes = ("nccl", GPU_BYTES) if self.device.type == "cuda" else ("gloo", CPU_BYTES)
        dist.init_process_group(backend, rendezvous, timedelta(seconds=timeout_s), world_size=ranks, rank=rank)
        values, seconds = torch.empty(size_bytes // 4, dtype=torch.float32, device=self.device), []
        is_right = True
        for _ in range(1 + ROUNDS):  # The first round sets the links up.
            values.fill_(rank + 1)[0].item()  # Reading a value waits for the device.
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            seconds.append(time.perf_counter() - began)
            is_right &= bool((values == ranks * (ranks + 1) // 2).all())
        return Timing(statistics.median(seconds[1:]), size_bytes, is_right)
