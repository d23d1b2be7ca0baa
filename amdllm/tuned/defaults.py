"""vLLM 0.27's config when it finds no file, for a recording that does not name its own. A contract test holds it."""

from bisect import bisect_left

from amdllm.tuned.shapes import MoeShape
from amdllm.tuned.tables import Config


def default_config(shape: MoeShape, tokens: int, on_rocm: bool) -> Config:
    weights, is_decode = shape.weights, tokens <= 64
    if weights.group:
        return {"BLOCK_SIZE_M": 16 << bisect_left((20, 40), tokens), "GROUP_SIZE_M": 1, "SPLIT_K": 1}
    if weights.block_shape and weights.dtype == "fp8_w8a8":
        columns, depth = weights.block_shape
        is_tiny = not on_rocm and tokens <= 8 and columns % 64 == 0
        tile = (16 if is_decode else 64, 64 if is_tiny else columns, depth)
        group, warps, stages = 1 if tokens <= 16 else 32, 4, 4 if is_tiny and tokens <= 4 else 3
    else:
        depth = 128 if is_decode or weights.dtype == "fp8_w8a8" else 64
        tile = (16 << bisect_left((32, 96, 512), tokens), 64 if is_decode else 128, depth)
        group, warps, stages = 16 if tokens // shape.E > 128 else 1, 4 if tokens <= 128 else 8, 4 if tokens <= 32 else 3
    return {
        **dict(zip(("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"), tile, strict=True)),
        "GROUP_SIZE_M": group,
        "SPLIT_K": 1,
        "num_warps": warps,
        "num_stages": 2 if on_rocm else stages,
    }
