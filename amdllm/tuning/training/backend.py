"""The trainer's experts kernels as a back end: their search space on each GPU, and how to start their workers."""

from functools import partial
from itertools import product

from amdllm.tuned_files.moe.files import Config
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.moe.backend import may_fit
from amdllm.tuning.trials import Backend, Compiler, Routing, Runner, Stack

GEMM = "GEMM"  # In a config on its way to a worker, the number of the GEMM that it is for.
CUDA = {
    "BLOCK_SIZE_M": (32, 64, 128, 256),
    "BLOCK_SIZE_N": (64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5, 7),
}
OTHER_AMD = CUDA | {"num_stages": (1, 2), "waves_per_eu": (0, 1, 2, 4)}
GFX950 = OTHER_AMD | {"num_stages": (1, 2, 3), "matrix_instr_nonkdim": (16, 32)}
GFX942 = OTHER_AMD | {"matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}


def training_backend(shape: MoeShape, routing: Routing) -> Backend:
    return Backend(partial(start_runner, shape, routing), partial(start_compiler, shape), partial(tile_space, shape))


def start_runner(shape: MoeShape, routing: Routing) -> Runner:
    from amdllm.tuning.training.workers import TrainingRunner  # Only workers need torch.

    return TrainingRunner(shape, routing)


def start_compiler(shape: MoeShape) -> Compiler:
    from amdllm.tuning.training.workers import TrainingCompiler

    return TrainingCompiler(shape)


def tile_space(shape: MoeShape, stack: Stack) -> list[Config]:
    knobs = CUDA if stack.backend == "cuda" else {"gfx942": GFX942, "gfx950": GFX950}.get(str(stack.arch), OTHER_AMD)
    configs = (dict(zip(knobs, values, strict=True)) for values in product(*knobs.values()))
    return [config for config in configs if may_fit(config, shape, stack)]
