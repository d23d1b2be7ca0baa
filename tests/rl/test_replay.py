"""Fused experts and routing replay, in verl's engine."""

import os

import pytest
import torch
from verl.workers.engine import EngineRegistry

from amdllm.models.routing import choosing_experts
from amdllm.models.size import model_size
from amdllm.rl.workload import RankRecorder
from tests.support import engines, steps
from tests.support.engines import PROMPTS, RESPONSES, TEMPERATURE, build_engine, infer, make_batch, train_step
from tests.support.models import write_random_model

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("one_rank")]
R3 = {"router_replay": {"mode": "R3"}}


@pytest.fixture
def moe(tmp_path):
    return write_random_model(tmp_path, "qwen3_moe")


@pytest.fixture
def routes(monkeypatch):
    """Every batch gets a random routing. As in verl, a sample's last token has zeros."""
    random = torch.Generator().manual_seed(0)
    drawn = [torch.rand(a + b, 2, 4, generator=random).topk(2).indices for a, b in zip(PROMPTS, RESPONSES, strict=True)]
    stored = [torch.cat([each[:-1], each[-1:] * 0]) for each in drawn]

    def with_routes(*args, **flags):
        return make_batch(*args, **flags).set(
            "routed_experts", torch.nested.as_nested_tensor(stored, layout=torch.jagged)
        )

    monkeypatch.setattr(engines, "make_batch", with_routes)
    return drawn


@torch.no_grad()
def log_probs_with(routes, model, engine):
    scores = []
    for tokens, own, count in zip(make_batch(engine)["input_ids"].unbind(), routes, RESPONSES, strict=True):
        with choosing_experts(model, model_size(model.config.to_dict()), lambda layer, *_, own=own: own[:, layer]):
            log_probs = (model(tokens[None]).logits[0, -count - 1 : -1] / TEMPERATURE).log_softmax(-1)
        scores.append(log_probs.gather(-1, tokens[-count:, None])[:, 0])
    return torch.cat(scores)


@pytest.mark.parametrize(
    ("options", "model_options"),
    [({}, {}), ({"pad_to_length": True, "pad_to_length_bucket": 64}, {}), ({}, {"use_remove_padding": False})],
    ids=["packed", "padded to a bucket", "padded"],
)
def test_the_policy_takes_the_recorded_experts(options, model_options, moe, routes, dtype, assert_near, tmp_path):
    engine = build_engine(tmp_path, dtype=dtype, engine=R3 | options, **model_options)
    expected = log_probs_with(routes, moe, engine)
    assert_near(infer(engine)["log_probs"], expected)
    assert engine.path["routing"] == "replayed" and (expected - engines.plain_log_probs(moe, engine)).abs().max() > 0.1


def test_the_reference_routes_for_itself(moe, routes, dtype, assert_near, tmp_path):
    for engine, flags in ({}, {}), (R3, {"no_lora_adapter": True}):
        built = build_engine(tmp_path, dtype=dtype, engine=engine)
        assert_near(infer(built, **flags)["log_probs"], engines.plain_log_probs(moe, built))


def test_responses_without_a_routing_stop_the_run(moe, dtype, tmp_path):
    with pytest.raises(RuntimeError, match="returned no routed_experts"):
        infer(build_engine(tmp_path, dtype=dtype, engine=R3))


def test_replay_with_shared_prompts_and_checkpointing_has_the_gradients_of_verls_path(moe, strategy, dtype, tmp_path):
    argv = f"{steps.REPLAY} {steps.UNCLIPPED} actor.entropy_coeff=0.1"
    tuned, stock = steps.both_ways(tmp_path, argv, strategy=strategy, dtype=dtype)
    steps.assert_same_training(tuned, stock, 1e-4 if dtype == "fp32" else 6e-2)
    routers = [gradient for gradient in tuned.gradients[0] if gradient.shape == (4, 128)]
    assert tuned.tokens < 0.75 * stock.tokens
    assert strategy == "fsdp" or (len(routers) == 2 and all(router.any() for router in routers))  # FSDP1's are flat.


@pytest.mark.long
def test_replay_on_two_ranks(moe, tmp_path, device):
    if device.type != "cpu":
        pytest.skip("tests/stacks covers GPUs")
    for tuned, stock in steps.on_two_ranks(
        tmp_path, "fsdp", ["1247"], [os.environ | {"STEP_OVERRIDES": steps.REPLAY}] * 2
    ):
        steps.assert_same_training(tuned, stock)


def test_fused_experts_train_as_transformers_own_do(moe, routes, strategy, dtype, assert_near, tmp_path, monkeypatch):
    """Both replay one routing, which rounding could otherwise change."""
    monkeypatch.setattr(EngineRegistry.get_engine_cls("language_model", strategy), "fuses", True)  # On a CPU too.
    monkeypatch.setenv("AMDLLM_TUNED_PATH", "fused_experts")
    fused = build_engine(tmp_path, strategy, dtype=dtype, engine=R3)
    monkeypatch.setenv("AMDLLM_TUNED_PATH", "")
    stock = build_engine(tmp_path, strategy, dtype=dtype, engine=R3)
    assert fused.path["experts"] == "fused" and "experts" not in stock.path, fused.notices
    assert_near(infer(fused)["log_probs"], infer(stock)["log_probs"])
    assert_near(train_step(fused), train_step(stock))


def test_the_workload_counts_each_pass_and_each_experts_tokens(moe, routes, dtype, tmp_path):
    engine = build_engine(tmp_path, dtype=dtype, engine=R3)
    recorder = RankRecorder([engine])
    train_step(engine, micro_batch_size_per_gpu=4)
    forward, backward, loads = recorder.close()
    tokens, replayed = sum(PROMPTS + RESPONSES), torch.cat([each[:-1] for each in routes])
    assert (forward, backward) == ({tokens: 2}, {tokens: 1})  # Checkpointing repeats the forward pass.
    for layer, counts in enumerate(loads):
        unrecorded = torch.tensor(counts) // 2 - replayed[:, layer].flatten().bincount()
        assert unrecorded.min() >= 0 and unrecorded.sum() == 2 * len(PROMPTS)
