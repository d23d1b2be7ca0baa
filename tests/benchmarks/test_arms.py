from pathlib import Path

import pytest

from benchmarks.step import arms
from benchmarks.step.engine import PARTS, parts_off
from benchmarks.step.recorded import Group, Replayed
from benchmarks.step.setting import Machine, Setting
from benchmarks.step.verl_config import composed
from benchmarks.step.workloads import WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore:Disabled critic")


def gpu(gib):
    return Setting(Path("/folder"), Machine("one", "GPU", gib), steps=4)


def test_verl_accepts_the_published_settings_with_four_mini_batches():
    config = composed(arms.published(gpu(79), WORKLOADS["a"]))
    actor = config.actor_rollout_ref.actor
    assert (actor.ppo_micro_batch_size_per_gpu, actor.use_kl_loss) == (80, True)
    assert config.data.train_batch_size == 4 * actor.ppo_mini_batch_size


@pytest.mark.parametrize(("gib", "name", "choice"), [(79, "a", "fsdp+liger"), (139, "b", "fsdp2+triton")])
def test_verl_accepts_the_best_settings(gib, name, choice):
    whole = composed(arms.best(gpu(gib), WORKLOADS[name], choice))
    config, env = whole.actor_rollout_ref, whole.ray_kwargs.ray_init.get("runtime_env", {}).get("env_vars", {})
    assert (env.get("PYTORCH_CUDA_ALLOC_CONF") == "expandable_segments:True") == (gib >= 100)
    assert config.actor.optim.override_optimizer_config == {"fused": True}
    assert config.rollout.free_cache_engine == (gib < 100)
    assert config.actor.ppo_max_token_len_per_gpu >= 8192
    assert config.rollout.engine_kwargs.vllm.distributed_executor_backend == "uni"


def test_verl_accepts_every_option_of_stock_and_a_replayed_workload():
    replayed = Replayed.of("replayed", [Group("Why?", [1] * 90, [[2] * 12000, [3] * 50])])
    whole = composed(arms.best(gpu(79), replayed, "+".join([*arms.STOCK_OPTIONS, "ngram3"])))
    engine = whole.actor_rollout_ref.rollout.engine_kwargs.vllm
    assert arms.likely_best(on_cpu=False, workload=replayed).endswith("+ngram3")
    assert engine.logits_processors == ["benchmarks.step.replay:Replay"]
    assert engine.speculative_config.num_speculative_tokens == 3
    assert whole.actor_rollout_ref.actor.ppo_max_token_len_per_gpu == 12000 + replayed.prompt_limit


def test_stock_gets_an_installed_liger_only_on_a_gpu(monkeypatch):
    monkeypatch.setattr(arms, "find_spec", lambda name: name == "liger_kernel")
    assert arms.likely_best(on_cpu=False) == "fsdp+older_trainer+liger"
    assert arms.likely_best(on_cpu=True) == "fsdp+poll"


def test_every_setting_of_the_job_is_the_same_in_the_stock_arms():
    setting, workload = gpu(79), WORKLOADS["a"]
    job = set(arms.amdllm(setting, workload)) - {"+recipe=grpo_qwen"}
    assert job <= set(arms.published(setting, workload)) & set(arms.best(setting, workload, "fsdp"))


def test_stock_on_a_gpu_loads_no_plugin_of_the_shell(monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "amdllm.rl.plugin")
    modules = arms.environment(gpu(79), "best", Path("/caches"))["VERL_USE_EXTERNAL_MODULES"]
    assert modules == "benchmarks.step.stock_on_gpu"


def test_each_side_keeps_its_caches_apart_and_amdllm_is_left_to_manage_those_of_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", "/elsewhere")
    env = arms.environment(gpu(79), "amdllm", Path("/caches"))
    assert env["XDG_CACHE_HOME"].startswith("/caches/")
    assert env.keys().isdisjoint({"VLLM_CACHE_ROOT", "VLLM_DISABLE_COMPILE_CACHE", "AMDLLM_CACHE"})


@pytest.mark.parametrize("side", ["best", "published"])
def test_stock_finds_its_triton_kernels_again(side, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/elsewhere")
    assert arms.environment(gpu(79), side, Path("/caches"))["TRITON_CACHE_DIR"].startswith("/caches/")


def test_an_arm_names_the_parts_that_it_lacks_or_the_only_ones_that_it_has():
    assert parts_off("amdllm") == []
    assert parts_off("amdllm-fused_head") == ["fused_head"]
    assert set(PARTS) - set(parts_off("amdllm+fused_head+packed_attention")) == {"fused_head", "packed_attention"}
    with pytest.raises(SystemExit, match="fused_head"):
        parts_off("amdllm-head")
