"""Mistakes that verl would accept, or would report only after the models have loaded."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from omegaconf import OmegaConf

from amdllm.config.compose import flatten
from amdllm.config.schema import require_choice
from amdllm.config.workarounds import version_is_in
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node
from amdllm.planning.draft import ACTOR, ROLLOUT, Draft
from amdllm.planning.site import Site
from amdllm.problems import Problem, error, nearest, refusal, warning

TESTED = {"python": ">=3.11,<3.13", "verl": ">=0.9.0,<=0.9.1", "ray": "==2.58.*", "vllm": ">=0.24.0,<=0.27.0"}
COUNTS = (
    "trainer.nnodes",
    "trainer.n_gpus_per_node",
    "trainer.total_epochs",
    "trainer.total_training_steps",
    "data.train_batch_size",
    "data.max_prompt_length",
    "data.max_response_length",
    f"{ACTOR}.ppo_mini_batch_size",
    f"{ROLLOUT}.n",
)
NEVER_NULL = ("trainer.logger", "trainer.test_freq", "trainer.save_freq")


def refuse_unplannable(draft: Draft) -> None:
    """The rest of planning calculates with these values."""
    given = flatten(draft.config)
    for key in draft.job.given:
        deleted = key in draft.job.stock and key not in given and OmegaConf.select(draft.config, key) is None
        if (deleted and key.startswith(("trainer.", "data."))) or (key in NEVER_NULL and given.get(key) is None):
            raise refusal(f"{key} must have a value.", key, fix=f"{key}={json.dumps(draft.job.stock[key])}")
    for key in COUNTS:
        value = given.get(key)
        may_be_unknown = (value is None and draft.job.stock[key] is None) or str(value).startswith("${")
        if not may_be_unknown and (type(value) is not int or value < 1):
            raise refusal(f"'{value}' is not a whole number above 0.", key, fix=f"{key}=1 or more")
    for key in draft.job.given:
        stock, value = draft.job.stock.get(key), given.get(key)
        if isinstance(stock, int | float) and isinstance(value, str) and not value.startswith("${"):
            kind = "true or false" if isinstance(stock, bool) else "a number"
            raise refusal(f"'{value}' is not {kind}.", key, fix=f"give {kind}; verl's default is {stock}")
    require_choice(draft.config, "trainer.resume_mode", ("auto", "disable", "resume_path"))
    if not draft["trainer.use_v1"]:
        raise refusal("amdllm runs verl's V1 trainer only.", "trainer.use_v1", fix="trainer.use_v1=true")
    if draft["trainer.val_only"] and not draft["trainer.val_before_train"]:
        message = "verl stops after its first validation, so without one it would train."
        raise refusal(message, "trainer.val_only", "trainer.val_before_train", fix="trainer.val_before_train=true")


def find_problems(draft: Draft, site: Site) -> Iterator[Problem]:
    yield from _misplaced_keys(draft)
    yield from _reward_file(draft, site)
    yield from _cpu_limits(draft) if site.platform == "cpu" else _gpu_limits(draft)
    if not site.assumed:
        engine = {draft[f"{ROLLOUT}.name"]} & {"vllm", "sglang"}
        yield from software_problems(site, ("torch", "verl", *engine), tested=("python", "verl", "ray", *engine))


def software_problems(site: Site, needed: Iterable[str], tested: Iterable[str]) -> list[Problem]:
    return list(dict.fromkeys(problem for node in site.nodes for problem in _software(node, site, needed, tested)))


def _misplaced_keys(draft: Draft) -> Iterator[Problem]:
    sections = {key.partition(".")[0] for key in draft.job.stock}
    for key in sorted(draft.job.given):
        section = key.partition(".")[0]
        if section in ("vllm", "sglang"):  # As AMD's release notes write them.
            fix = f"++{ROLLOUT}.engine_kwargs.{key}={draft[key]}"
            yield error("Nothing reads this key where it is.", key, fix=fix)
        elif section not in sections and (guess := nearest(section, sections)) and section in draft.config:
            yield warning("Nothing reads this key.", key, fix=guess + key.removeprefix(section))


def _reward_file(draft: Draft, site: Site) -> Iterator[Problem]:
    key = "reward.custom_reward_function.path"
    path = draft[key]
    if path and site.embedded and "://" not in path and not Path(path).is_file():
        yield error(f"{path} does not exist.", key, fix=f"{key}=FILE.py")


def _cpu_limits(draft: Draft) -> Iterator[Problem]:
    required = {f"{ACTOR}.strategy": "fsdp2", f"{ROLLOUT}.tensor_model_parallel_size": 1, "trainer.device": "cpu"}
    if draft.has_critic:
        required["critic.strategy"] = "fsdp2"
    if draft["actor_rollout_ref.model.lora_rank"]:
        required["actor_rollout_ref.model.lora.merge"] = True
    for key, value in required.items():
        if draft[key] != value:
            yield error(f"On a CPU this must be {value}, not {draft[key]}.", key, fix=f"{key}={value}")
    if draft["trainer.v1.trainer_mode"] == "separate_async":
        key = "trainer.v1.trainer_mode"
        yield error("A separate rollout pool needs GPUs.", key, fix=f"{key}=colocate_async")


def _gpu_limits(draft: Draft) -> Iterator[Problem]:
    if draft[f"{ROLLOUT}.name"] == "transformers":
        yield error("The transformers rollout runs on CPUs only.", f"{ROLLOUT}.name", fix="platform=cpu")


def _software(node: Node, site: Site, needed: Iterable[str], tested: Iterable[str]) -> Iterator[Problem]:
    for package in needed:
        if package not in node.versions:
            yield error(f"{package} is not installed on {node.name}.", fix="install it there (docs/install.md)")
    if site.platform != "cpu" and node.versions.get("torch", "").endswith("+cpu"):
        yield error(f"The torch on {node.name} is a CPU build.", "platform", fix="install a GPU build, or platform=cpu")
    if family(site.platform) == "rocm" and "amdsmi" not in node.versions:
        message = f"amdsmi is not installed on {node.name}. Without it, Ray and vLLM find no GPU."
        yield error(message, fix="pip install /opt/rocm/share/amd_smi")
    for package in tested:
        version, wanted = node.versions.get(package), TESTED.get(package)
        if version and wanted and not version_is_in(version, wanted):
            yield warning(f"{package} {version} is outside the tested range.", fix=f"use {package}{wanted}")
