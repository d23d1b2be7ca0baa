"""The names of tuned files. A worker asks vLLM itself; this copy serves plans and logs, under a contract test."""

import re
from collections.abc import Iterable

from amdllm.tuned.shapes import MoeShape

# For a dry run. vLLM has fixed names for the first two only, and calls the others whatever amdsmi does.
LIKELY_DEVICE_NAMES = {
    "mi300x": "AMD_Instinct_MI300X",
    "mi325x": "AMD_Instinct_MI325X",
    "mi350x": "AMD_Instinct_MI350_OAM",
    "mi355x": "AMD_Instinct_MI355_OAM",
}
_PART = re.compile(r"(\w+)=(\[[^]]*]|[^,]*)")
_MEANING = {
    "E": "the model, or expert parallelism",
    "N": "the model, or tensor parallelism",
    "device_name": "the GPU, or the name that the engine gives it",
    "dtype": "the weights' format",
    "block_shape": "the blocks of the weights' scales",
}


def vllm_name(shape: MoeShape, device_name: str) -> str:
    device = re.sub(r"[\s/]+", "_", device_name)
    device = "NVIDIA_H200" if "H200" in device.split("_") else device
    return f"{_name(shape, shape.N, device, shape.weights.label).replace(' ', '')}.json"


def sglang_name(shape: MoeShape, torch_device_name: str) -> str:
    """SGLang counts int4 weights as packed, labels int8 activations, and keeps the space in a block's shape."""
    weights = shape.weights
    features = shape.N // 2 if weights.bits == 4 else shape.N
    name = _name(shape, features, torch_device_name.replace(" ", "_"), weights.dtype if weights.bits < 16 else None)
    return f"{name}{',per_channel_quant=True' * weights.per_channel}.json"


def is_tuned_name(name: str) -> bool:
    return name.startswith("E=") and name.endswith(".json")


def name_parts(name: str) -> dict[str, str]:
    return dict(_PART.findall(name.removesuffix(".json")))


def differences(wanted: str, offered: str, ignoring: Iterable[str] = ()) -> list[str]:
    """A phrase for each part in which two names differ."""
    ours, theirs = name_parts(offered), name_parts(wanted)
    return [
        f"{part} is {theirs.get(part, 'absent')} in the name wanted and {ours.get(part, 'absent')} in the file"
        + (f" ({_MEANING[part]})" if part in _MEANING else "")
        for part in {**theirs, **ours}
        if part not in ignoring and ours.get(part) != theirs.get(part)
    ]


def _name(shape: MoeShape, features: int, device: str, label: str | None) -> str:
    block = shape.weights.block_shape
    parts = {
        "E": shape.E,
        "N": features,
        "device_name": device,
        "dtype": label,
        "block_shape": list(block) if block and all(block) else None,
    }
    return ",".join(f"{part}={value}" for part, value in parts.items() if value is not None)
