import math

import pytest
import torch

from amdllm.diagnosis.kernels import OPERATIONS
from amdllm.kernels import contenders
from amdllm.kernels.contenders import Contender, Sizes, fastest, time_contenders
from amdllm.models.size import GatedDelta


@pytest.fixture
def operations(device, monkeypatch):
    if device.type == "cpu":  # For Triton's interpreter.
        small = {
            "LAYER_ELEMENTS": 1024,
            "SEQUENCE_TOKENS": (9, 4),
            "HEAD_TOKENS": 8,
            "EXPERT_TOKENS": 8,
            "MAX_ROUNDS": 1,
        }
        for name, value in small.items():
            monkeypatch.setattr(contenders, name, value)
    sizes = Sizes(64, 128, 2, 1, 32, 300, False, torch.float16 if device.type == "cpu" else torch.bfloat16, device)
    return contenders.all_contenders(sizes, GatedDelta(1, 2, 2, 16, 16, 4), experts=4, top_k=2, inner=32)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operations_first_and_last_contenders_are_right_and_can_be_timed(operation, operations, device):
    pair, generator = [operations[operation][0], operations[operation][-1]], torch.get_rng_state()
    for contender in pair:
        contender.check()
    assert all(0 < seconds < math.inf for seconds in time_contenders(pair, device).values())
    assert torch.equal(generator, torch.get_rng_state())


def test_a_contender_that_runs_out_of_memory_has_no_time():
    def too_large():
        raise torch.OutOfMemoryError

    pair = [Contender("small", lambda: list), Contender("large", too_large)]
    seconds = time_contenders(pair, torch.device("cpu"))
    assert seconds["small"] < seconds["large"] == math.inf


def test_a_disturbance_that_outlasts_the_usual_rounds_does_not_overturn_the_preference(monkeypatch):
    """The times are made up."""
    times = {"fused": iter([9] * 7 + [1]), "plain": iter([2] * 8)}
    monkeypatch.setattr(contenders, "_seconds_for", lambda call, _: next(times[call()]))
    pair = [Contender(name, lambda name=name: lambda: name) for name in times]
    assert time_contenders(pair, torch.device("cpu")) == {"fused": 1, "plain": 2}


def test_a_lead_within_the_noise_does_not_overturn_the_preference():
    assert (fastest({"fused": 1.03, "plain": 1}), fastest({"fused": 1.1, "plain": 1})) == ("fused", "plain")
