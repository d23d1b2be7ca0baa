"""Compile a candidate config on a CPU, into the cache from which a GPU will load it.

Triton compiles one binary for each pattern of sizes, strides and alignments. To meet the same patterns, the kernel's
own launch code runs here on tensors without memory, with each launch turned into a compilation.
"""

import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from amdllm.patches.triton import compiling_only
from amdllm.tuned_files.moe.files import Config
from amdllm.tuning.trials import Failure, Stack

META = torch.device("meta")


@dataclass(frozen=True)
class _CompileOnlyDriver:
    """As much of a Triton driver as compiling needs. Triton keeps a kernel's binaries by device, here the target."""

    target: GPUTarget

    def get_current_target(self) -> GPUTarget:
        return self.target

    get_current_device = get_current_target

    def get_current_stream(self, _: Any) -> None:
        pass


class AheadCompiler(ABC):
    kernel_prefix = ""  # Of the names of the kernels that the config is for.

    @abstractmethod
    def launch(self, tokens: int, config: Config) -> None:
        """Run the kernel's launch code on the meta device."""

    def compile(self, stack: Stack, tokens: int, config: Config) -> Failure | None:
        try:
            kernels = self.kernels(stack, tokens, config)
        except Exception as cause:
            last_line = (str(cause).strip().splitlines() or [""])[-1]
            return Failure("error", f"{type(cause).__name__}: {last_line}"[:300])
        for kernel in kernels:
            if kernel.metadata.shared > stack.shared_bytes:
                return Failure("dropped", f"needs {kernel.metadata.shared} bytes of LDS, of {stack.shared_bytes}")
            if spilled := _spilled_registers(kernel):
                return Failure("dropped", f"spills {spilled} registers")
        return None

    def kernels(self, stack: Stack, tokens: int, config: Config) -> list[Any]:
        """Compile for this stack, and return the kernels that the config is for."""
        triton.runtime.driver.set_active(_CompileOnlyDriver(GPUTarget(stack.backend, stack.arch, stack.warp_size)))
        with compiling_only() as compiled:
            self.launch(tokens, config)
        return [kernel for kernel in compiled if kernel.name.startswith(self.kernel_prefix)]


def _spilled_registers(kernel: Any) -> int:
    if "amdgcn" in kernel.asm:
        return sum(map(int, re.findall(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])))
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as binary:
        binary.write(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return sum(map(int, re.findall(r"\bSTACK:(\d+)", usage))) // 4
