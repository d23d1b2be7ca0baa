"""Whatever is asked for, pasting the plan's fixes gives a job that verl can run."""

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from tests.support.inputs import MODELS, described_model, sums
from tests.support.plans import cluster, fixes, node, plan, spelt_out
from tests.support.verl_rules import broken_rules

pytestmark = pytest.mark.integration
WITH_FLASH = {"versions": {"flash_attn": "2.8"}}
MACHINES = [
    [node(**WITH_FLASH)],
    [node(gpus=1)],
    [node(gpus=6, **WITH_FLASH)],
    [node("cuda", gpus=4, gpu_bytes=80 << 30, **WITH_FLASH)],
    cluster(2, **WITH_FLASH),
    cluster(3, gpus=4),
]
VALUES = {
    "trainer.n_gpus_per_node": [4, 8, 3, 16],
    "trainer.nnodes": [1, 2, 3],
    "trainer.total_training_steps": [5, 1000, 0],
    "trainer.total_epochs": [1, 30],
    "trainer.total_epoch": [2],
    "trainer.resume_mode": ["disable", "Auto"],
    "data.train_batch_size": [256, 100, 96, 7, 4096, "many"],
    "data.gen_batch_size": [32, 100],
    "data.max_prompt_length": [1024, 8, 5000],
    "data.max_response_length": [256, 8192, 20000, 50000],
    "model.use_remove_padding": [False],
    "model.enable_gradient_checkpointing": [False, "yes"],
    "actor.strategy": ["fsdp2", "FSDP"],
    "actor.ppo_mini_batch_size": [64, 12, 96, 512, 1],
    "actor.ppo_micro_batch_size_per_gpu": [4, 16, 7, 160],
    "actor.ppo_micro_batch_size": [32],
    "actor.use_dynamic_bsz": [True, False],
    "actor.ppo_max_token_len_per_gpu": [512, 16384, 500000],
    "actor.ulysses_sequence_parallel_size": [2, 3, 4, 8],
    "actor.use_kl_loss": [True],
    "actor.fsdp_config.fsdp_size": [1, 3, 4],
    "actor.fsdp_config.optimizer_offload": [False, True],
    "actor.checkpoint.async_save": [True],
    "rollout.n": [5, 1, 8, 3],
    "rollout.tensor_model_parallel_size": [1, 2, 3, 4, 8, 16],
    "rollout.data_parallel_size": [2, 3],
    "rollout.expert_parallel_size": [2, 4],
    "rollout.pipeline_model_parallel_size": [2],
    "rollout.log_prob_micro_batch_size_per_gpu": [4, 7],
    "rollout.log_prob_use_dynamic_bsz": [True, False],
    "rollout.max_model_len": [600, 4096, 65536],
    "rollout.gpu_memory_utilization": [0.02, 0.6, 0.98, 60],
    "ref.log_prob_micro_batch_size_per_gpu": [4, 7],
    "critic.ppo_mini_batch_size": [32, 4, 100],
    "critic.ppo_micro_batch_size_per_gpu": [4],
    "critic.ppo_max_token_len_per_gpu": [512, 8192],
}
OVERRIDES = [f"{key}={value}" for key, values in VALUES.items() for value in values]


def fixes_for_lost_responses(planned):
    """The formulas ask for sizes that are safe then too. The plan only warns of those that are not."""
    return [problem.fix for problem in planned.problems if "lost a mini-batch of" in problem.message]


@settings(derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck))
@given(
    argv=st.lists(st.sampled_from(OVERRIDES), min_size=4, max_size=12),
    estimator=st.sampled_from(["grpo", "gae"]),
    nodes=st.sampled_from(MACHINES),
    model=st.sampled_from(["Qwen2-7B-Instruct", "SmolLM2-135M-Instruct", "deepseek-llm-7b-chat", "Qwen3-30B-A3B"]),
    rows=st.sampled_from([2048, 300, 5]),
)
def test_pasting_every_fix_once_gives_a_clean_plan(argv, estimator, nodes, model, rows):
    job = [
        f"model={described_model(model)}",
        f"data.train_files={sums(rows)}",
        f"data.val_files={sums(8, first=100_000)}",
    ]
    job += [f"algorithm.adv_estimator={estimator}", *spelt_out(" ".join(argv))]
    first = plan(*job, nodes=nodes)
    note("\n".join(map(str, first.problems)))
    if any("No setting brings it within the GPU" in problem.message for problem in first.problems):
        job.append("memory.check=false")
        first = plan(*job, nodes=nodes)

    fixed = plan(*job, *fixes(first), nodes=nodes) if first.is_broken else first

    assert fixes(fixed) == []
    if safer := fixes_for_lost_responses(fixed):
        fixed = plan(*job, *fixes(first), *safer, nodes=nodes)
    assert broken_rules(fixed.config, MODELS[model], rows) == []
