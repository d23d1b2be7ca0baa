"""The shipped recipes, and AMD's published command line, against verl itself."""

import hydra
import pytest
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from amdllm.config.schema import own_defaults
from amdllm.config.shipped import RECIPES
from amdllm.config.trees import flatten
from amdllm.training.trainer import refuse_if_verl_objects
from tests.support.plans import OFFLINE, cluster, node, plan, qwen_plan, refused
from tests.support.published import AMD_GRPO

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
ON_CPU = ["grpo_smollm", "grpo_tiny", "ppo_tiny"]
MACHINES = {"1": [node(gpus=1)], "3": [node(gpus=3)], "8": [node("mi355x")], "4x8": cluster(4)}


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """verl opens the critic's config and tokenizer to validate."""
    from tests.support.models import write_random_model

    folder = tmp_path_factory.mktemp("model")
    write_random_model(folder, "llama")
    return [*OFFLINE, f"model={folder}"]


def assert_verl_would_run(planned):
    config, roles = planned.config, planned.config.actor_rollout_ref
    assert not planned.is_broken, planned.problems
    refuse_if_verl_objects(config)
    rollout = omega_conf_to_dataclass(roles.rollout)
    # What verl's validation leaves to the first step.
    ranks = config.trainer.nnodes * config.trainer.n_gpus_per_node
    share, remainder = divmod(roles.actor.ppo_mini_batch_size * rollout.n, ranks)
    assert remainder == ranks % rollout.tensor_model_parallel_size == 0
    assert config.data.train_batch_size % roles.actor.ppo_mini_batch_size == 0
    if roles.actor.use_dynamic_bsz:
        assert roles.actor.ppo_max_token_len_per_gpu >= config.data.max_prompt_length + config.data.max_response_length
    else:
        sizes = [roles.rollout.log_prob_micro_batch_size_per_gpu, roles.ref.log_prob_micro_batch_size_per_gpu]
        assert all(share % size == 0 for size in [roles.actor.ppo_micro_batch_size_per_gpu, *sizes])
    assert config.trainer.save_freq > 0 and config.data.seed is not None and config.trainer.logger == ["console"]


def test_the_promised_recipes_ship():
    for_gpus = ["grpo_qwen", "ppo_qwen", "grpo_deepseek", "ppo_deepseek", "grpo_qwen_math", "grpo_qwen3_moe"]
    assert set(NAMES) >= {*for_gpus, *ON_CPU}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_adapts_to_the_gpus(name, machine, offline):
    assert_verl_would_run(plan(f"+recipe={name}", "platform=auto", *offline, nodes=MACHINES[machine]))


@pytest.mark.parametrize("name", NAMES)
def test_on_a_cpu_a_recipe_runs_or_names_one_that_does(name, offline):
    words, here = [f"+recipe={name}", *offline], [node("cpu", cores=2)]
    if name in ON_CPU:
        assert_verl_would_run(plan(*words, nodes=here))
    else:
        assert "+recipe=grpo_tiny" in refused(*words, nodes=here)


def test_amds_command_line_keeps_every_value_and_every_other_change_is_listed(offline):
    words = [*AMD_GRPO, *OFFLINE[1:], f"actor_rollout_ref.model.path={offline[-1].partition('=')[2]}"]
    planned = plan(*words)
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        stock = hydra.compose("ppo_trainer", words)
    ours, theirs = (flatten(OmegaConf.to_container(config, resolve=True)) for config in (planned.config, stock))

    assert not planned.problems
    refuse_if_verl_objects(planned.config)
    given = {word.partition("=")[0] for word in words}
    assert {key: ours[key] for key in given} == {key: theirs[key] for key in given}
    # Stock verl with just the listed settings added is the config that runs.
    for derived in planned.derived:
        OmegaConf.update(stock, derived.key, derived.value, force_add=True)
    own = own_defaults()
    ours = {key: value for key, value in ours.items() if key.partition(".")[0] not in own}
    assert ours == flatten(OmegaConf.to_container(stock, resolve=True))


def test_grpo_qwen_is_amds_command_line_with_checkpoints():
    published = flatten(plan(*AMD_GRPO, *OFFLINE[1:], "actor_rollout_ref.model.path=builtin:tiny", "run.dir=/r").config)
    recipe = flatten(qwen_plan("run.dir=/r").config)
    assert {key for key in recipe if recipe[key] != published[key]} == {"model", "trainer.save_freq"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ppo_qwen", (16, 32, 2, 0.4)), ("ppo_deepseek", (16, 32, 4, 0.4)), ("grpo_deepseek", (80, 80, 2, 0.4))],
)
def test_on_eight_gpus_the_sizes_are_the_published_ones(name, expected):
    roles = plan(f"+recipe={name}", *OFFLINE).config.actor_rollout_ref
    assert expected == (
        roles.actor.ppo_micro_batch_size_per_gpu,
        roles.rollout.log_prob_micro_batch_size_per_gpu,
        roles.rollout.tensor_model_parallel_size,
        roles.rollout.gpu_memory_utilization,
    )
