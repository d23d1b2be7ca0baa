"""vLLM's own kernel in Triton's interpreter, against the reference that every candidate must match."""

from importlib.metadata import version

import pytest
import torch

from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.batches import random_batch
from amdllm.tuning.moe import runner
from amdllm.tuning.moe.layer import Layer
from amdllm.tuning.runner import REBENCHMARK_ROUNDS
from amdllm.tuning.trials import AITER_CONFIG, Failure
from tests.support.experts import every_format
from tests.support.made_up_timings import stack

CPU = torch.device("cpu")
FORMATS = every_format("float16")  # The interpreter cannot multiply bfloat16.
TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
pytestmark = pytest.mark.usefixtures("pretend")


@pytest.mark.parametrize(
    "shape",
    [
        *(MoeShape(4, 128, 256, 2, 4, weights) for weights in FORMATS.values()),
        MoeShape(2, 128, 256, 2, 8, FORMATS["16-bit"]),
        MoeShape(4, 128, 256, 2, 4, FORMATS["16-bit"], gated=False),
    ],
    ids=[*FORMATS, "expert parallel", "ungated"],
)
def test_vllm_matches_the_reference_and_one_wrong_token_does_not(shape):
    torch.manual_seed(0)
    layer, batch = Layer(shape, CPU), random_batch(shape, 9, "uniform", CPU)
    actual, expected = layer.run(batch, TILE), layer.reference(batch)
    assert layer.mismatch(actual, expected) is None
    assert 0.1 < expected.std() < 2
    busiest = expected.norm(dim=-1).argmax()
    for wrong in (torch.nan, 0.7):
        assert layer.mismatch(actual.index_copy(0, busiest, actual[busiest, None] * wrong), expected)


@pytest.mark.parametrize("arch", ["gfx942", 90])
def test_rows_are_padded_only_where_the_engines_are(arch, pretend):
    pretend(arch=arch)
    padding = 128 if arch == "gfx942" and version("vllm") == "0.27.0" else 0
    layer = Layer(MoeShape(4, 128, 256, 2, 4, FORMATS["16-bit"]), CPU)
    assert (layer.up.stored.stride(1), layer.down.stored.stride(1)) == (256 + padding, 128)


def test_skewed_routing_has_busy_experts_and_no_token_chooses_one_twice():
    shape = MoeShape(64, 128, 256, 4, 64, FORMATS["16-bit"])
    uniform, skewed = (random_batch(shape, 4096, routing, CPU).expert_ids for routing in ("uniform", "skewed"))
    assert uniform.flatten().bincount().max() < 1.3 * 256 and skewed.flatten().bincount().max() > 6 * 256
    assert all(len(set(ids)) == 4 for ids in skewed.tolist())


class UncapturedGraph:
    """A stand-in that runs the last call and has no clock."""

    def __init__(self, calls):
        self.calls, self.output = len(calls), calls[-1]()

    def launch(self):
        return lambda: 1.0


def test_the_bench_tells_a_bad_candidate_from_a_bad_gpu(monkeypatch):
    monkeypatch.setattr(runner, "Graph", UncapturedGraph)
    monkeypatch.setattr(runner, "measure_peaks", lambda _: (1e9, 1e12))
    monkeypatch.setattr(runner, "stack", stack)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    moe = runner.MoeRunner(MoeShape(4, 128, 256, 2, 4, FORMATS["16-bit"]), "skewed", device="cpu")

    info = moe.describe((1,))
    assert (info.file, info.sglang_file) == ("E=4,N=128,device_name=Made_up.json", None)
    assert info.floor_us == {1: pytest.approx(2 * 3 * 128 * 256 * 2 / 1e3, abs=0.1)}
    assert not isinstance(moe.time(1, TILE), Failure)
    assert len(moe.rebenchmark(1, TILE, info.baselines[1]).challenger) == REBENCHMARK_ROUNDS
    assert moe.time(1, TILE | {"BLOCK_SIZE_N": 48}).kind == "error"
    run = Layer.run
    monkeypatch.setattr(Layer, "run", lambda layer, batch, config: run(layer, batch, config) * (1 + (config == TILE)))
    assert moe.time(1, TILE).kind == moe.rebenchmark(1, TILE, TILE).kind == "wrong"
    monkeypatch.setattr(Layer, "run", lambda layer, batch, config: batch.hidden)
    with pytest.raises(RuntimeError, match="even a plain config fails"):
        moe.time(1, TILE)


@pytest.mark.parametrize(("form", "experts", "scaling"), [("16-bit", 4, 0), ("16-bit", 2, 0), ("fp8 in blocks", 4, 5)])
def test_aiter_is_called_through_vllms_own_wrapper(form, experts, scaling, monkeypatch):
    """AITER is not installed, so its stand-in returns the arguments that vLLM hands to it."""
    from vllm._aiter_ops import rocm_aiter_ops

    monkeypatch.setattr(rocm_aiter_ops, "shuffle_weights", lambda *weights: [each.clone() for each in weights])
    monkeypatch.setattr(torch.ops.vllm, "rocm_aiter_fused_moe", lambda *arguments: arguments, raising=False)
    shape = MoeShape(experts, 128, 256, 2, 4, FORMATS[form])
    layer, batch = Layer(shape, CPU), random_batch(shape, 3, "uniform", CPU)
    hidden, up, down, weights, ids, mask, activation, quantisation, *_ = layer.run(batch, AITER_CONFIG)
    assert hidden is batch.hidden and up.is_shuffled and down.shape == (experts, 256, 128)
    assert (weights.dtype, ids.dtype, activation, quantisation) == (torch.float32, torch.int32, 0, scaling)
    assert mask is None if experts == 4 else mask.tolist() == [1, 1, 0, 0, 0]
