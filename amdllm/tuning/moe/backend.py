"""vLLM's fused-MoE kernel as a back end: its search space on each GPU, and how to start its workers."""

import math
from functools import partial
from itertools import product

from amdllm.tuned_files.moe.files import Config
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.trials import Backend, Compiler, Routing, Runner, Stack

CUDA = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 8, 16, 32, 64),
    "SPLIT_K": (1,),  # vLLM runs no other value, and its int4 kernel needs the key.
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
# Triton forces kpack to 1 on gfx950. That GPU has enough LDS for a third stage.
GFX950 = CUDA | {
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 4, 8, 16, 32),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (2, 3),
    "waves_per_eu": (0, 1, 2, 4),
    "matrix_instr_nonkdim": (16, 32),
}
GFX942 = GFX950 | {"num_stages": (2,), "kpack": (1, 2)}
OTHER_AMD = {knob: values for knob, values in GFX942.items() if knob not in ("kpack", "matrix_instr_nonkdim")}
MAX_ACCUMULATORS = {"cuda": 128, "hip": 256}  # Per thread: half of its registers.


def vllm_backend(shape: MoeShape, routing: Routing) -> Backend:
    return Backend(partial(start_runner, shape, routing), partial(start_compiler, shape), partial(moe_space, shape))


def start_runner(shape: MoeShape, routing: Routing) -> Runner:
    from amdllm.tuning.moe.runner import MoeRunner  # Only workers need torch and vLLM.

    return MoeRunner(shape, routing)


def start_compiler(shape: MoeShape) -> Compiler:
    from amdllm.tuning.moe.compiler import MoeCompiler

    return MoeCompiler(shape)


def moe_space(shape: MoeShape, stack: Stack) -> list[Config]:
    knobs = CUDA if stack.backend == "cuda" else {"gfx942": GFX942, "gfx950": GFX950}.get(str(stack.arch), OTHER_AMD)
    configs = (dict(zip(knobs, values, strict=True)) for values in product(*knobs.values()))
    return [config for config in configs if _suits_shape(config, shape) and may_fit(config, shape, stack)]


def _suits_shape(config: Config, shape: MoeShape) -> bool:
    columns, depth, weights = config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"], shape.weights
    if columns > max(2 * max(shape.up_features, shape.K) - 1, 32) or depth > max(2 * max(shape.N, shape.K) - 1, 32):
        return False
    if weights.group:  # That kernel reads the weights without a mask.
        return shape.N % depth == 0 == shape.K % depth
    return not weights.block_shape or depth <= min(weights.block_shape)  # vLLM would cut a deeper tile down to this.


def may_fit(config: Config, shape: MoeShape, stack: Stack) -> bool:
    """Prune configs that clearly overflow the registers or LDS. The compiler checks the rest exactly."""
    rows, columns, depth = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"]
    if config.get("matrix_instr_nonkdim", 0) > min(rows, columns):
        return False
    accumulators = rows * columns / (config["num_warps"] * stack.warp_size)
    activation_bytes = 1 if shape.weights.quantises_activations else 2
    stage_bytes = depth * (rows * activation_bytes + math.ceil(columns * shape.weights.bits / 8))
    is_warp_group = stack.backend == "cuda" and int(stack.arch) >= 90 and rows >= 64  # These use one more buffer.
    buffers = config["num_stages"] - (not is_warp_group)
    return 2 <= accumulators <= MAX_ACCUMULATORS[stack.backend] and buffers * stage_bytes <= stack.shared_bytes
