"""All memory in use on an otherwise idle GPU, and the plan's estimate of it."""

import json
import time
from pathlib import Path

import psutil

GIB, SAMPLE_EVERY_S, RELEASE_S = 2**30, 0.01, 20


class MemoryTrace:
    """What other processes have taken since it was made, as (seconds, GiB) at each change."""

    def __init__(self) -> None:
        self._own_gib, self._began = used_gib(), time.monotonic()
        self.points = [(0.0, 0.0)]

    def sample(self) -> None:
        if (used := round(self.used_gib() - self._own_gib, 2)) != self.points[-1][1]:
            self.points.append((round(time.monotonic() - self._began, 2), used))

    def used_gib(self) -> float:
        return used_gib()

    def wait_for_release(self) -> None:
        """The driver frees a dead process's memory a little later, and the next arm must find the GPU empty."""
        deadline = time.monotonic() + RELEASE_S
        while self.points[-1][1] > 0.1 and time.monotonic() < deadline:
            time.sleep(0.1)
            self.sample()

    @property
    def peak_gib(self) -> float:
        return max(used for _, used in self.points)


class DescendantsTrace(MemoryTrace):
    """What this process's descendants hold, by NVIDIA's driver. Other work may share the GPU."""

    def __init__(self) -> None:
        self._own_gib, self._began, self.points = 0.0, time.monotonic(), [(0.0, 0.0)]
        self._is_ours: dict[int, bool] = {}

    def used_gib(self) -> float:
        import pynvml

        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        if new := {user.pid for user in users} - self._is_ours.keys():
            descendants = {child.pid for child in psutil.Process().children(recursive=True)}
            self._is_ours |= {pid: pid in descendants for pid in new}
        return sum(user.usedGpuMemory for user in users if self._is_ours[user.pid]) / GIB


def used_gib() -> float:
    import torch

    free, total = torch.cuda.mem_get_info()
    return (total - free) / GIB


def planned_memory(run: Path) -> dict | None:
    """A plan for the CPU has no estimate."""
    return json.loads((run / "plan.json").read_text())["memory"]


def beside_estimate(estimate: dict, measured_gib: float) -> str:
    phases = estimate["phases_gib"]
    phase = max(phases, key=lambda phase: phases[phase]["total"])
    estimated = phases[phase]["total"]
    return (
        f"estimated {estimated:.1f} GiB in '{phase}', measured {measured_gib:.1f}, {estimated / measured_gib - 1:+.1%}"
    )
