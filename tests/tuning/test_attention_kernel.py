"""The workers that tune the decode attention, as far as they run without a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from amdllm.kernels import paged_attention_triton
from amdllm.kernels.paged_attention import AttentionTile, default_tile
from amdllm.kernels.paged_cases import Load
from amdllm.tuned_files.attention import AttentionShape
from amdllm.tuning.attention import workers
from amdllm.tuning.attention.backend import tile_space
from amdllm.tuning.attention.plan import AttentionKernel
from tests.support.attention_tiles import ATTENTION_TILE
from tests.support.commands import REPOSITORY, SHELL
from tests.support.made_up_timings import stack

pytestmark = pytest.mark.integration
SMALL = AttentionKernel(AttentionShape(2, 1, 64), "float16", "ROCM_ATTN", Load(272, 40, 2), 512)
COMPILE_FOR_INSTINCT = """
from amdllm.kernels.paged_attention import AttentionTile, default_tile
from amdllm.tuning.attention.backend import start_compiler
from amdllm.tuning.attention.plan import AttentionKernel, AttentionShape, Load
from tests.support.made_up_timings import stack
shape, load = AttentionShape(14, 2, 128), Load(2048, 2048, 8)
compiler = start_compiler(AttentionKernel(shape, "bfloat16", "ROCM_ATTN", load, 9216))
tuned, too_large = AttentionTile(32, 32, 608, 128, 4, 2, 2, 32, 2), AttentionTile(128, 128, 608, 128, 2, 2, 4)
for config in (default_tile(128, is_instinct=True).as_config(), too_large.as_config() | {"QUERIES": 8}):
    failure = compiler.compile(stack("", "hip", "gfx942"), 64, config)
    print(failure and failure.kind)
for kernel in compiler.kernels(stack("", "hip", "gfx942"), 64, tuned.as_config()):
    print(kernel.metadata.waves_per_eu, kernel.metadata.matrix_instr_nonkdim, kernel.metadata.kpack, sep=",")
"""


class EagerGraph:
    """Stands in for a captured graph. It runs the calls once, and every replay takes a microsecond."""

    def __init__(self, calls):
        self.calls, self.output = len(calls), [call() for call in calls][-1]

    def launch(self):
        return lambda: 1.0


@pytest.fixture
def start_runner(monkeypatch):
    for name, value in {"CACHE_BYTES": 2**20, "MIN_LAYERS": 2, "MAX_LAYERS": 2, "Graph": EagerGraph}.items():
        monkeypatch.setattr(workers, name, value)
    monkeypatch.setattr(workers, "current_stack", lambda *_, **__: stack("", "hip", "gfx942"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "")
    return lambda **changes: workers.AttentionRunner(replace(SMALL, **changes), "cpu")


@pytest.mark.parametrize("backend", ["ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN"])
def test_the_default_and_a_tile_with_amds_knobs_match_the_reference(backend, start_runner):
    runner = start_runner(backend=backend)
    baseline = runner.describe((8,)).baselines[8]
    assert AttentionTile.of(baseline) == default_tile(64, is_instinct=True)
    assert runner.time(2, baseline | {"programs": 4, "QUERIES": 1}) == 1
    assert runner.time(8, ATTENTION_TILE | {"BLOCK_SIZE_K": 128, "waves_per_eu": 2, "kpack": 2, "QUERIES": 4}) == 1


def test_a_tile_that_loses_a_few_keys_fails_its_trial(start_runner, monkeypatch):
    def attend_to_fewer(*arguments):
        *_, schedule, spans, _ = arguments
        if schedule.tile.keys == 64:
            spans.records[0, 1] += 16
        attend(*arguments)

    attend = paged_attention_triton.attend
    monkeypatch.setattr(paged_attention_triton, "attend", attend_to_fewer)
    assert start_runner().time(2, ATTENTION_TILE | {"BLOCK_SIZE_K": 64, "QUERIES": 1}).kind == "wrong"


def test_candidates_compile_on_a_cpu_with_amds_knobs_and_one_that_overflows_is_dropped():
    output = subprocess.check_output([sys.executable, "-c", COMPILE_FOR_INSTINCT], env=SHELL, cwd=REPOSITORY, text=True)
    # A request's own spans have 16 rows here, and a shared prompt's have 32.
    assert output.split() == ["None", "dropped", "2,16,2", "2,32,2"]


@pytest.mark.parametrize(
    ("backend", "arch", "knobs"),
    [
        ("hip", "gfx942", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}),
        ("hip", "gfx950", {"waves_per_eu", "matrix_instr_nonkdim"}),
        ("cuda", 90, set()),
    ],
)
def test_each_gpu_is_searched_with_its_own_knobs(backend, arch, knobs):
    space = tile_space(128, stack("", backend, arch))
    assert {frozenset(config) for config in space} == {frozenset({*ATTENTION_TILE, *knobs})}
    assert all(AttentionTile.of(config).as_config() == config for config in space)
