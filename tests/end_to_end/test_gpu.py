"""One run on the card with vLLM, checked in several ways."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.gpu_engines import engine_overrides
from tests.support.living import living

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    argv = ["+recipe=ppo_tiny", "platform=auto", "trainer.n_gpus_per_node=1", "workarounds.expandable_segments=true"]
    roles = ["actor.use_kl_loss=true", "rollout.enforce_eager=true"]
    argv += engine_overrides()
    scratch = tmp_path_factory.mktemp("gpu")
    with living(scratch / "run", scratch, *argv, *(f"actor_rollout_ref.{override}" for override in roles)) as alive:
        alive.until_steps_are_taken(2)
        alive.watch.sample()
        done = alive.end(0)
    done.watch = alive.watch
    return done


def test_everything_listens_on_loopback(run):
    assert any("vllm" in name.lower() for _, name in run.watch.listening) and run.watch.exposed() == set()


def test_ppo_learns_through_vllm(run):
    first, last = run.first_and_last_reward()
    assert last > first + 0.3
    assert max(run.series("training/rollout_probs_diff_mean")) < 0.02
    assert AutoModelForCausalLM.from_pretrained(run.folder / "model").config.model_type == "llama"


def test_every_role_takes_the_tuned_path(run):
    engines = run.workers("trainer")[0]["engines"]
    assert set(engines) == {"policy", "reference", "critic"}
    for engine in engines.values():
        assert engine["path"]["attention"] in ("packed, flash-attn", "packed, PyTorch varlen"), engine
    assert engines["policy"]["path"]["head"] == engines["reference"]["path"]["head"] == "fused"


def test_the_allocator_workarounds_reach_vllm(run):
    (server,) = run.workers("rollout")
    assert server["env"]["PYTORCH_ALLOC_CONF"] == server["env"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert server["engine_kwargs"]["vllm"]["disable_custom_all_reduce"] is True
    assert server["vllm"]["disable_custom_all_reduce"] is True
