"""The workers that tune the trainer's kernels, as far as they run without a GPU."""

import subprocess
import sys

import pytest
import torch

from amdllm.kernels.experts_tiles import SMALL_TILES, Tile, Tiles
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuned_files.moe.weights import Weights
from amdllm.tuned_files.training import GEMMS
from amdllm.tuning.batches import random_batch
from amdllm.tuning.runner import worst_row_error
from amdllm.tuning.training.backend import tile_space
from amdllm.tuning.training.workers import Operands
from tests.support.commands import REPOSITORY, SHELL
from tests.support.experts import QWEN3_SHAPE
from tests.support.made_up_timings import stack

pytestmark = pytest.mark.integration
COMPILE_FOR_GFX942 = """
from amdllm.kernels.experts_tiles import Tile
from amdllm.tuning.training.backend import start_compiler
from tests.support.experts import QWEN3_SHAPE
from tests.support.made_up_timings import stack
fits, too_large = Tile(64, 128, 32, 4, 2, 2, 16, 2), Tile(256, 256, 128, 8, 2)
for gemm, tile in [*((gemm, fits) for gemm in range(6)), (1, too_large)]:
    failure = start_compiler(QWEN3_SHAPE).compile(stack("", "hip", "gfx942"), 4096, tile.as_config() | {"GEMM": gemm})
    print(failure and failure.kind)
"""


def test_each_gemm_gives_the_same_output_with_another_tile(device):
    operands = Operands(MoeShape(4, 32, 64, 2, 4, Weights("float16", "float16")), 40, "skewed", device)
    for gemm, _ in enumerate(GEMMS):
        outputs = [operands.run(gemm, tile, operands.routings[0]) for tile in (Tile(32, 32, 16, 4, 2), SMALL_TILES[0])]
        assert outputs[1].any() and worst_row_error(*outputs) < 5e-3
    assert Tiles._fields == GEMMS


def test_candidates_with_amds_knobs_compile_on_a_cpu_and_one_that_overflows_is_dropped():
    output = subprocess.check_output([sys.executable, "-c", COMPILE_FOR_GFX942], env=SHELL, cwd=REPOSITORY, text=True)
    assert output.split() == ["None"] * 6 + ["dropped"]
    for config in tile_space(QWEN3_SHAPE, stack("", "hip", "gfx942")):
        assert (
            Tile.of(config).as_config() == config and {"waves_per_eu", "matrix_instr_nonkdim", "kpack"} <= config.keys()
        )


def test_random_batches_follow_recorded_loads():
    torch.manual_seed(0)
    loads = torch.tensor([0, *(3000 // rank for rank in range(4, 131))])
    drawn = random_batch(QWEN3_SHAPE, 4000, [loads.tolist()], torch.device("cpu")).expert_ids.flatten().bincount()
    assert drawn[0] == 0 and (drawn / drawn.sum() - loads / loads.sum()).abs().sum() < 0.08
