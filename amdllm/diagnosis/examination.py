"""What is measured on each node, beyond what a plan asks of it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

import psutil

from amdllm.diagnosis.locks import stale_locks
from amdllm.hardware.variables import redact

# Each prints one line. A broken native library can crash or hang on import, so each has a process of its own.
PROBES = {
    "amdsmi": "import amdsmi; amdsmi.amdsmi_init(); print(len(amdsmi.amdsmi_get_processor_handles()))",
    "torch": "import torch; print(torch.cuda.device_count())",
    "aiter": "import aiter; aiter.gemm_a8w8; print('imports')",  # PyPI's package of that name is unrelated.
    "flashinfer": "import flashinfer; print(flashinfer.__version__)",
    "sglang": "import sglang, sgl_kernel; print(sglang.__version__)",
}


@dataclass(frozen=True)
class Probe:
    works: bool
    said: str


@dataclass(frozen=True)
class Examination:
    probes: dict[str, Probe]  # Of the packages that are installed.
    shared_memory_bytes: int
    stale_locks: list[str]
    interfaces: list[str]
    collective_env: dict[str, str]


def examine(timeout_s: float) -> Examination:
    locks = stale_locks()
    installed = [name for name in PROBES if find_spec(name) and not (name == "aiter" and locks)]  # It would wait.
    with ThreadPoolExecutor() as threads:
        probes = dict(zip(installed, threads.map(lambda name: _probe(name, timeout_s), installed), strict=True))
    return Examination(
        probes,
        shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        locks,
        sorted(name for name, state in psutil.net_if_stats().items() if state.isup),
        redact({name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "RCCL_", "GLOO_"))}),
    )


def _probe(package: str, timeout_s: float) -> Probe:
    try:
        done = subprocess.run(
            [sys.executable, "-c", PROBES[package]], capture_output=True, text=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        return Probe(False, f"no answer within {timeout_s:g} s")
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return Probe(done.returncode == 0, lines[-1][:300] if lines else f"it ended with status {done.returncode}")
