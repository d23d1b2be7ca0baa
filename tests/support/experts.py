"""MoE layers for the tests."""

import json

from amdllm.kernels.experts_tiles import Tile, Tiles
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuned_files.moe.weights import Weights

QWEN3_MOE = {
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144,
    "hidden_size": 2048, "torch_dtype": "bfloat16",
}  # fmt: skip
QWEN3_SHAPE = MoeShape(128, 768, 2048, 8, 128, Weights("bfloat16"))
TILE = Tile(64, 128, 32, 4, 2, waves_per_eu=2)


def every_format(activations):
    return {
        "16-bit": Weights(activations, activations),
        "fp8": Weights("fp8_w8a8", activations),
        "fp8 by channel": Weights("fp8_w8a8", activations, per_channel=True),
        "fp8 in blocks": Weights("fp8_w8a8", activations, (128, 128)),
        "int8": Weights("int8_w8a16", activations),
        "int8 in groups": Weights("int8_w8a16", activations, (0, 64)),
        "int8 activations": Weights("int8_w8a8", activations, per_channel=True),
        "int4": Weights("int4_w4a16", activations, (0, 32)),
        "int4 with zero points": Weights("int4_w4a16", activations, (0, 32), has_zero_points=True),
    }


def write_config(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(QWEN3_MOE | changes))
    return folder


def write_tiles(folder, **shape):
    gemms = {gemm: {"config": TILE.as_config()} for gemm in Tiles._fields}
    content = {"shape": QWEN3_SHAPE.as_json() | shape, "architectures": {"gfx942": {"tokens": {"4096": gemms}}}}
    (folder / "training.json").write_text(json.dumps({"format": 1} | content))


def write_workload(folder):
    """A made-up step of 10 s, of a model with two layers."""
    calls = {"rollout": {1: 1, 70: 300, 500: 700, 8000: 4}, "forward": {8192: 30}, "backward": {8192: 10}}
    (folder / "workload.json").write_text(json.dumps({"format": 1, **calls, "loads": [[*range(128)], [5] * 128]}))
    rows = ({"step": step, "timing_s/step": seconds} for step, seconds in enumerate([50, 10], 1))
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder
