"""The third command of docs/training.md, on what the first two left. The demo's rule is watched, and not trained on."""

from statistics import fmean

import pytest

from tests.support.commands import train
from tests.support.gpu_engines import engine_overrides
from tests.support.rlhf import reward_model_run, sft_run

pytestmark = pytest.mark.integration
WATCHED = "scoring.scorer={reward_model:1,custom:0}"


def against_the_model(folder, recipe, *argv):
    models = f"model={sft_run().folder}", f"reward.reward_model.model_path={reward_model_run().folder}"
    return train(folder, f"+recipe={recipe}", *models, *argv)


def rise(run, name):
    values = run.series(name)
    return fmean(values[-3:]) - fmean(values[:3])


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    return against_the_model(tmp_path_factory.mktemp("rlhf"), "grpo_tiny", WATCHED, "trainer.total_training_steps=7")


@pytest.mark.modes
def test_rl_raises_the_models_score_and_with_it_the_true_reward(grpo):
    assert grpo.series("critic/score/mean") == pytest.approx(grpo.series("reward/reward_model_score/mean"), abs=1e-5)
    assert rise(grpo, "critic/score/mean") > 1 and rise(grpo, "reward/custom_score/mean") > 0.2
    assert set(grpo.series("reward/failed_share")) == {0}


@pytest.mark.modes
def test_validation_reports_the_model_and_the_rule(grpo):
    before, after = grpo.series("val-aux/amdllm/tiny/reward_model_score/mean@1")
    assert after > before and grpo.series("val-core/amdllm/tiny/acc/mean@1")[-1] > 0.6
    assert f"the reward model {reward_model_run().folder}/model" in grpo.stdout


@pytest.mark.long
def test_ppo_learns_from_the_model_alone_with_a_critic_that_starts_from_it(tmp_path):
    critic = f"critic.model.path={reward_model_run().folder}"
    run = against_the_model(tmp_path, "ppo_tiny", "scoring.scorer=reward_model", critic)
    assert rise(run, "critic/score/mean") > 1 and not run.series("reward/custom_score/mean")


@pytest.mark.gpu
def test_vllm_serves_the_model_beside_the_trainer(tmp_path):
    argv = ["platform=auto", "trainer.n_gpus_per_node=1", "actor_rollout_ref.rollout.enforce_eager=true"]
    argv += [*engine_overrides(), *engine_overrides("reward.reward_model.rollout")]
    run = against_the_model(tmp_path, "grpo_tiny", WATCHED, *argv)
    assert rise(run, "critic/score/mean") > 1 and rise(run, "reward/custom_score/mean") > 0.2
    assert set(run.series("reward/failed_share")) == {0}
