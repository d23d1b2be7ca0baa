"""The shipped recipes, and AMD's published command line, against verl itself."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import hydra
import pytest
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from amdllm.core.config.schema import own_defaults
from amdllm.core.config.shipped import RECIPES
from amdllm.core.config.trees import flatten
from amdllm.core.hardware.gpus import INSTINCT_GIB
from amdllm.core.planning.draft import TEACHER_PATH
from amdllm.models.tiny_config import CONFIG
from amdllm.rl.trainer import validate_verl_config
from tests.support.commands import run
from tests.support.inputs import described_model, scratch, sums
from tests.support.plans import DATA, OFFLINE, cluster, composed, is_supervised, node, plan, qwen_plan, refused
from tests.support.published import AMD_GRPO
from tests.support.verl_rules import broken_rules

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml") if not is_supervised(path))
IN_A_MODE = [name for name in NAMES if "modes/" in (RECIPES / f"{name}.yaml").read_text()]
MARKED_NAMES = [pytest.param(name, marks=[pytest.mark.modes] * (name in IN_A_MODE)) for name in NAMES]
ON_CPU = [name for name in NAMES if "smollm" in name or "tiny" in name]
MACHINES = {"1": [node("mi355x", 1)], "3": [node("mi355x", 3)], "4x8": cluster(4)}


@cache
def programs(first):
    """Rows in MBPP's layout."""
    rows = [{"text": f"Return {n}.", "test_list": [f"assert f() == {n}"]} for n in range(first, first + 128)]
    (path := scratch() / f"programs-{first}.jsonl").write_text(
        "\n".join(json.dumps(row | {"prompt": row["text"]}) for row in rows)
    )
    return path


def offline(name):
    """The recipe, with the sizes of its own model and with as many rows as it needs."""
    model = composed(f"+recipe={name}").config.model
    inputs = [] if model == "builtin:tiny" else [f"model={described_model(Path(model).name)}", *DATA]
    if "code" in name:
        inputs += [f"data.{split}_files={programs(first)}" for split, first in (("train", 0), ("val", 1000))]
    if name == "grpo_qwen_environment":
        inputs[1:] = ["data.train_files=seeds:512"]
    return [f"+recipe={name}", *inputs]


def assert_verl_would_run(planned):
    config = planned.config
    assert not planned.is_broken, planned.problems
    if not planned.models:  # verl opens the critic's folder, which a run would first have to make.
        with pytest.MonkeyPatch.context() as patch:  # With LoRA, verl would import vLLM for its largest rank.
            patch.setitem(sys.modules, "verl.workers.rollout.vllm_rollout.utils", mock.Mock())
            validate_verl_config(config)
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    model = CONFIG if planned.model == "builtin:tiny" else json.loads(Path(planned.model, "config.json").read_text())
    model |= model.get("text_config", {})
    for staged in planned.models.values():
        model = model | staged.changes
    assert broken_rules(config, model, planned.datasets[0].rows) == []
    assert config.trainer.save_freq > 0 and config.data.seed is not None and config.trainer.logger == ["console"]


def test_the_promised_recipes_ship():
    for_gpus = ["grpo_qwen", "ppo_qwen", "grpo_deepseek", "ppo_deepseek", "grpo_qwen_math", "grpo_qwen3_moe"]
    assert set(NAMES) >= {*for_gpus, *ON_CPU}


@pytest.mark.integration
@pytest.mark.parametrize("platform", INSTINCT_GIB)
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_plans_cleanly_on_every_instinct_gpu(name, platform):
    planned = plan(*offline(name), f"platform={platform}", nodes=[node("cpu")], dry=True)
    assert planned.problems == [] and ("megatron" in name or planned.memory.peak[0] < planned.memory.gpu_bytes)
    assert_verl_would_run(planned)


@pytest.mark.parametrize("platform", INSTINCT_GIB)
def test_responses_of_32_000_tokens_fit_without_offload_or_sequence_parallelism(platform):
    argv = *offline("grpo_qwen3_reasoning"), "data.max_response_length=32000", f"platform={platform}"
    planned = plan(*argv, nodes=[node("cpu")], dry=True)
    actor = planned.config.actor_rollout_ref.actor
    assert planned.problems == [] and planned.memory.peak[0] < 0.85 * planned.memory.gpu_bytes
    assert not actor.fsdp_config.optimizer_offload and actor.ulysses_sequence_parallel_size == 1


@pytest.mark.parametrize("platform", INSTINCT_GIB)
@pytest.mark.parametrize("modes", ["[rloo,async]", "sglang", "distill"])
def test_the_modes_without_a_recipe_of_their_own_plan_cleanly_too(modes, platform):
    teacher = [f"{TEACHER_PATH}={described_model()}"] * (modes == "distill")
    planned = qwen_plan(f"+mode={modes}", *teacher, f"platform={platform}", nodes=[node("cpu")], dry=True)
    assert planned.problems == [] and planned.memory.peak[0] < planned.memory.gpu_bytes
    assert ("sglang_attention" in [entry.name for entry in planned.workarounds]) == (modes == "sglang")
    assert_verl_would_run(planned)


@pytest.mark.parametrize("modes", ["[lora,dapo,async]", "gspo", "rloo", "reinforce_pp"])
def test_the_modes_plan_cleanly_over_the_demo(modes):
    planned = plan("+recipe=grpo_tiny", f"+mode={modes}", nodes=[node("cpu", cores=2)])
    assert planned.problems == []
    assert_verl_would_run(planned)


@pytest.mark.modes
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_adapts_its_sizes_to_the_gpus(name, machine):
    assert_verl_would_run(plan(*offline(name), "platform=auto", "memory.check=false", nodes=MACHINES[machine]))


@pytest.mark.parametrize("name", MARKED_NAMES)
def test_on_a_cpu_a_recipe_runs_or_names_one_that_does(name):
    argv, here = offline(name), [node("cpu", cores=2)]
    if name in ON_CPU:
        assert_verl_would_run(plan(*argv, nodes=here))
    else:
        assert "+recipe=grpo_tiny" in refused(*argv, nodes=here)


def test_amds_command_line_keeps_every_value_and_every_other_change_is_listed(tmp_path):
    for split, rows in {"train": sums(2048), "val": sums(8, first=100_000)}.items():
        assert run("prepare", rows, "--out", tmp_path / f"{split}.parquet").returncode == 0
    argv = [*AMD_GRPO, *(f"data.{split}_files={tmp_path}/{split}.parquet" for split in ("train", "val"))]
    argv.append(f"actor_rollout_ref.model.path={described_model()}")
    planned = plan(*argv)
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        stock = hydra.compose("ppo_trainer", argv)
    ours, theirs = (flatten(OmegaConf.to_container(config, resolve=True)) for config in (planned.config, stock))

    assert not planned.problems
    validate_verl_config(planned.config)
    given = {word.partition("=")[0] for word in argv}
    assert {key: ours[key] for key in given} == {key: theirs[key] for key in given}
    # Stock verl with just the listed settings added is the config that runs.
    for derived in planned.derived:
        OmegaConf.update(stock, derived.key, derived.value, force_add=True)
    own = own_defaults()
    ours = {key: value for key, value in ours.items() if key.partition(".")[0] not in own}
    assert ours == flatten(OmegaConf.to_container(stock, resolve=True))


def test_grpo_qwen_in_amds_mode_is_amds_command_line_with_checkpoints():
    published = flatten(plan(*AMD_GRPO, *OFFLINE, "run.dir=/r").config)
    recipe = flatten(qwen_plan("+mode=amd_grpo_qwen", "run.dir=/r").config)
    assert {key for key in recipe if recipe[key] != published[key]} == {
        "trainer.save_freq",
        "trainer.max_actor_ckpt_to_keep",
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ppo_qwen", (16, 32, 2, 0.4)), ("ppo_deepseek", (16, 32, 4, 0.4)), ("grpo_deepseek", (80, 80, 2, 0.4))],
)
def test_in_amds_modes_the_sizes_are_the_published_ones(name, expected):
    roles = plan(*offline(name), f"+mode=amd_{name}").config.actor_rollout_ref
    assert expected == (
        roles.actor.ppo_micro_batch_size_per_gpu,
        roles.rollout.log_prob_micro_batch_size_per_gpu,
        roles.rollout.tensor_model_parallel_size,
        roles.rollout.gpu_memory_utilization,
    )


@pytest.mark.parametrize("name", ["grpo_qwen", "ppo_qwen", "dapo_qwen", "grpo_qwen3_moe"])
@pytest.mark.parametrize("response_tokens", [1024, 16384])
def test_a_recipe_leaves_speed_and_memory_to_the_plan_and_so_takes_long_responses(name, response_tokens):
    planned = plan(*offline(name), f"data.max_response_length={response_tokens}")
    assert planned.problems == [] and planned.config.actor_rollout_ref.actor.use_dynamic_bsz
    assert [key for key in planned.given if re.search("micro_batch|max_token|memory_utilization|offload", key)] == []
    assert_verl_would_run(planned)


@pytest.mark.parametrize("platform", INSTINCT_GIB)
def test_the_reasoning_recipe_also_fits_responses_of_32768_tokens(platform):
    argv = *offline("grpo_qwen3_reasoning"), "data.max_response_length=32768", f"platform={platform}"
    planned = plan(*argv, nodes=[node("cpu")], dry=True)
    assert planned.problems == [] and planned.memory.peak[0] < planned.memory.gpu_bytes
