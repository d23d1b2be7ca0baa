"""The GPUs of this machine, found in milliseconds and without torch."""

import os
import subprocess
from pathlib import Path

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


def family(platform: str) -> str:
    return "rocm" if platform in ROCM_PLATFORMS else platform


def find_gpus(root: Path = Path("/")) -> list[str]:
    """The platform of each GPU, whatever the masks say."""
    amd = _amd_gpus(root)
    # An AMD GPU that is no Instinct may be the processor's own graphics, beside an NVIDIA card.
    return amd if set(amd) - {"rocm"} else _nvidia_gpus() or amd


def _amd_gpus(root: Path) -> list[str]:
    gpus = []
    for path in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        try:
            properties = {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
        except (OSError, ValueError):  # A container may not read the nodes that it was not given.
            continue
        render_node = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        if properties.get("simd_count") and os.access(render_node, os.R_OK | os.W_OK):
            gpus.append(INSTINCT_BY_PCI_ID.get(properties.get("device_id", 0), "rocm"))
    return gpus


def _nvidia_gpus() -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return ["cuda" for line in listing.splitlines() if line.startswith("GPU ")]
