"""The GPUs of this machine, found in milliseconds and without torch."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

INSTINCT_BY_PCI_ID = {
    0x74A1: "mi300x",
    0x74B5: "mi300x",  # Virtual function.
    0x74A5: "mi325x",
    0x74B9: "mi325x",  # Virtual function.
    0x75A0: "mi350x",
    0x75A3: "mi355x",
}
ROCM_PLATFORMS = (*dict.fromkeys(INSTINCT_BY_PCI_ID.values()), "rocm")  # "rocm" is any other AMD GPU.
PLATFORMS = ("cpu", "cuda", *ROCM_PLATFORMS)
INSTINCT_GIB = {"mi300x": 192, "mi325x": 256, "mi350x": 288, "mi355x": 288}


class Gpu(NamedTuple):
    platform: str
    memory_bytes: int | None


def family(platform: str) -> str:
    return "rocm" if platform in ROCM_PLATFORMS else platform


def find_gpus(root: Path = Path("/")) -> list[Gpu]:
    """Every GPU, whatever the masks say."""
    amd = _amd_gpus(root)
    # An AMD GPU that is no Instinct may be the processor's own graphics, beside an NVIDIA card.
    return amd if any(gpu.platform != "rocm" for gpu in amd) else _nvidia_gpus() or amd


def _amd_gpus(root: Path) -> list[Gpu]:
    gpus = []
    for folder in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*")):
        properties = _kfd_properties(folder)
        render_node = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        if properties.get("simd_count") and os.access(render_node, os.R_OK | os.W_OK):
            platform = INSTINCT_BY_PCI_ID.get(properties.get("device_id", 0), "rocm")
            gpus.append(Gpu(platform, _kfd_properties(folder / "mem_banks/0").get("size_in_bytes")))
    return gpus


def _kfd_properties(folder: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, (folder / "properties").read_text().splitlines())}
    except (OSError, ValueError):  # A container may not read the nodes that it was not given.
        return {}


def _nvidia_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        mebibytes = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [Gpu("cuda", int(size) << 20 if size.strip().isdecimal() else None) for size in mebibytes if size.strip()]
