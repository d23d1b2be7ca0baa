"""RL on two GPU ranks through vLLM, with the tuned path on."""

import os
from contextlib import contextmanager

import pytest

from amdllm.diagnosis.training import MODELS
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from tests.support.gpu_engines import LEAN, engine_overrides
from tests.support.living import living
from tests.support.models import write_random_model
from tests.support.plans import spelt_out
from tests.support.rlhf import reward_model_run, sft_run
from tests.support.steps import REPLAY, assert_same_training, on_two_ranks

pytestmark = pytest.mark.gpu
ROLLOUT, REWARD_MODEL = "actor_rollout_ref.rollout", "reward.reward_model.rollout"
GRPO, EAGER = "+recipe=grpo_tiny", "rollout.enforce_eager=true"
SHORT = "trainer.total_training_steps=14"
CASES = {
    "tensor parallelism with graphs": f"{GRPO} {SHORT} rollout.tensor_model_parallel_size=2",
    "PPO": f"+recipe=ppo_tiny {EAGER} {SHORT}",
    "LoRA": f"{GRPO} {EAGER} +mode=lora actor.optim.lr=5e-3",
    "asynchronous": f"{GRPO} {EAGER} {SHORT} +mode=async",
}
VICTIMS = {"engine": lambda run: run.named("VLLM::EngineCor"), "rank": lambda run: run.worker("trainer")}


@pytest.fixture
def training(two_ranks, tmp_path):
    @contextmanager
    def start(overrides, engines=(ROLLOUT,)):
        argv = [
            *spelt_out(overrides),
            "platform=auto",
            "trainer.val_before_train=false",
            "trainer.test_freq=-1",
            *two_ranks.layout,
        ]
        argv += LEAN
        for engine in engines:
            argv += engine_overrides(engine, two_ranks.engine)
        with living(tmp_path / "run", tmp_path, *argv, wrapper=two_ranks.wrapper) as run:
            yield run

    return start


def assert_learns_in_agreement(run, min_rise=0.15, max_gap=0.1):
    first, last = run.first_and_last_reward()
    assert last > first + min_rise and max(run.series("training/rollout_logprob_gap")) < max_gap
    assert [rank["engines"]["policy"]["path"]["head"] for rank in run.workers("trainer")] == ["fused", "fused"]
    assert "failed its check" not in run.stdout and (run.folder / "model/model.safetensors").exists()


@pytest.mark.parametrize("case", CASES)
def test_learning(case, training, tmp_path):
    write_tiny_model(tmp_path / "model", WORDS, {"num_key_value_heads": 2})  # One for each rank of a replica.
    with training(f"{CASES[case]} model={tmp_path}/model recovery.restarts=0") as run:
        done = run.end(0)
    assert_learns_in_agreement(done, max_gap=0.4 if case == "asynchronous" else 0.1)  # Older weights wrote its tokens.
    assert len(done.workers("rollout")) == 2 or "tensor" in case


def test_learning_with_experts_and_routing_replay(training, tmp_path):
    argv = f"{GRPO} {EAGER} {SHORT} +mode=router_replay actor.strategy=fsdp2 model.enable_gradient_checkpointing=true"
    write_tiny_model(tmp_path / "model", WORDS, MODELS["MoE"])
    with training(f"{argv} model={tmp_path}/model actor.optim.lr=5e-4 recovery.restarts=0") as run:
        assert_learns_in_agreement(done := run.end(0))
    assert done.workers("trainer")[0]["engines"]["policy"]["path"]["experts"] == "fused" or "faster here" in done.stdout
    assert all(done.json("workload.json")[name] for name in ("rollout", "forward", "backward", "loads"))


def test_learning_from_a_reward_model(training):
    models = f"model={sft_run().folder} reward.reward_model.model_path={reward_model_run().folder}"
    argv = f"{GRPO} {EAGER} {SHORT} {models} scoring.scorer=reward_model recovery.restarts=0"
    argv += f" {REWARD_MODEL}.enforce_eager=true"
    with training(argv, engines=(ROLLOUT, REWARD_MODEL)) as run:
        assert_learns_in_agreement(run.end(0), min_rise=0.5)


@pytest.mark.parametrize(
    ("strategy", "victim"),
    [("fsdp", "engine"), ("fsdp2", "rank")],
    ids=["FSDP1 and a killed engine", "FSDP2 and a killed rank"],
)
def test_learning_with_two_replicas_and_recovery(strategy, victim, training):
    with training(
        f"{GRPO} {EAGER} {SHORT} actor.strategy={strategy} actor.use_kl_loss=true trainer.save_freq=3"
    ) as run:
        run.until_steps_are_taken(4)
        VICTIMS[victim](run).kill()
        done = run.end(0)
    assert "Restart 1 of" in done.stdout and "resumed from step" in done.stdout and len(done.workers("rollout")) == 2
    assert_learns_in_agreement(done)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_gradients_equal_verls_with_uneven_work(strategy, family, two_ranks, tmp_path):
    """Both sides replay one routing, which rounding could otherwise change."""
    write_random_model(tmp_path, family, tie_word_embeddings=True)
    env = os.environ | {"STEP_OVERRIDES": REPLAY * (family == "qwen3_moe")}
    envs = [env | ({"NCCL_HOSTID": f"host{rank}"} if two_ranks.wrapper else {}) for rank in (0, 1)]
    for tuned, stock in on_two_ranks(tmp_path, strategy, ["1247", "0123456"], envs):
        assert_same_training(tuned, stock, tolerance=6e-2)


def test_learning_with_speculation_and_tensor_parallelism(training, tmp_path):
    pytest.importorskip("vllm", minversion="0.32")
    write_tiny_model(tmp_path / "model", WORDS, MODELS["dense"])
    argv = f"{GRPO} {SHORT} model={tmp_path}/model actor.optim.lr=1e-3 recovery.restarts=0 tuned_path.speculation=true"
    argv += " rollout.tensor_model_parallel_size=2 data.max_response_length=32 rollout.ignore_eos=true"
    with training(f"{argv} rollout.cudagraph_capture_sizes=[256,512]") as run:
        assert_learns_in_agreement(done := run.end(0), min_rise=0.1)
    assert done.workers("rollout")[0]["decoding"]["drafts"] == "amdllm"
    assert max(done.series("rollout/draft_acceptance")) > 0.1
