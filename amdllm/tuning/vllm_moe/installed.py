"""What the vLLM and the Triton of this worker say of themselves."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
import triton
from triton.runtime.cache import triton_key
from vllm.model_executor.layers.fused_moe import fused_moe as kernel

from amdllm.problems import Refusal
from amdllm.tuned.names import name_parts
from amdllm.tuned.shapes import MoeShape
from amdllm.tuned.tables import LADDER, Table, entry_for, read_table
from amdllm.tuning.trials import Stack

NEIGHBOURS = 4


def stack() -> Stack:
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(driver.get_current_device())
    return Stack(
        device_name=name_parts(kernel.get_config_file_name(1, 1, None))["device_name"],
        backend=target.backend,
        arch=target.arch,
        warp_size=target.warp_size,
        compute_units=properties["multiprocessor_count"],
        shared_bytes=properties["max_shared_mem"],
        triton=_triton_version(),
        triton_build=hashlib.sha256(triton_key().encode()).hexdigest()[:12],
        vllm=metadata.version("vllm"),
        torch=str(torch.__version__),
    )


def file_name(shape: MoeShape) -> str:
    return kernel.get_config_file_name(shape.E, shape.N, shape.weights.label, shape.weights.block_list)


def baselines(shape: MoeShape, batch_sizes: Iterable[int]) -> tuple[Table, bool]:
    """What vLLM would use at every size that a file must cover, and whether that comes from a file of its own."""
    shipped = kernel.get_moe_configs(shape.E, shape.N, shape.weights.label, *(shape.weights.block_list or (0, 0)))
    sizes = sorted({*LADDER, *batch_sizes, *(shipped or ())})
    if not shipped:
        return _defaults(shape, sizes), False
    return {tokens: entry_for(shipped, tokens) for tokens in sizes}, True


def hints(shape: MoeShape, sizes: list[int]) -> list[Table]:
    """vLLM's default, which its own file may lose to on a newer Triton, then the files most like the one wanted."""
    wanted = name_parts(file_name(shape))

    def distance(path: Path) -> float:
        parts = name_parts(path.name)
        sizes_apart = sum(abs(math.log2(int(parts[part]) / int(wanted[part]))) for part in ("E", "N"))
        same_maker = ("AMD" in parts["device_name"]) == ("AMD" in wanted["device_name"])
        penalties = {"device_name": 2 if same_maker else 20, "dtype": 6, "block_shape": 3, "backend": 100}
        return sizes_apart + sum(penalty for part, penalty in penalties.items() if parts.get(part) != wanted.get(part))

    shipped = Path(str(kernel.__file__)).with_name("configs").glob("E=[0-9]*,N=[0-9]*,device_name=*.json")
    tables = [_defaults(shape, sizes)]
    for path in sorted(sorted(path for path in shipped if path.name != file_name(shape)), key=distance)[:NEIGHBOURS]:
        with suppress(Refusal):
            tables.append(read_table(path))
    return tables


def _triton_version() -> str:
    """Only the package's metadata has a vendor's mark, and ROCm's wheels go by other names."""
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return triton.__version__


def _defaults(shape: MoeShape, sizes: Iterable[int]) -> Table:
    layer = (shape.E, shape.N, shape.K, shape.topk, shape.weights.label, shape.weights.block_list)
    # vLLM 0.24 omits the group for a native int4 kernel, and an entry of a file also serves sizes that run Triton's.
    return {tokens: {"GROUP_SIZE_M": 1} | kernel.get_default_config(tokens, *layer) for tokens in sizes}
