"""Plans for machines that the tests describe. Nothing here runs on, or reports as, that hardware."""

import re
import shlex

import pytest

from amdllm.core.config import compose
from amdllm.core.hardware.node import Node
from amdllm.core.problems import Refusal
from amdllm.rl.plan import make_plan
from tests.support.inputs import described_model, sums

VERSIONS = {"python": "3.12.3", "torch": "2.12.0", "verl": "0.9.0", "ray": "2.58.0", "vllm": "0.27.0", "amdsmi": "26.0"}
VERSIONS |= {"fla": "0.6.2", "qwen_vl_utils": "0.0.14"}
# What keeps a GPU recipe away from the hub.
DATA = [f"data.train_files={sums(2048)}", f"data.val_files={sums(8, first=100_000)}"]
OFFLINE = [f"model={described_model()}", *DATA]


def node(platform="mi300x", gpus=8, env=None, versions=None, **fields):
    gpus = 0 if platform == "cpu" else gpus
    versions = {name: version for name, version in (VERSIONS | (versions or {})).items() if version}
    return Node(
        fields.pop("name", "described"), platform, gpus, fields.pop("cores", 128), versions, env or {}, **fields
    )


def cluster(count, gpus=8, **fields):
    fields = {"ray_gpus": gpus, "ray_cpus": 128} | fields
    return [node(name=f"node{index}", ray_id=f"id{index}", **fields) for index in range(count)]


def composed(*argv, **options):
    return compose.compose_job(argv, **options)


def is_supervised(recipe):
    return recipe.stem.startswith(("sft_", "dpo_", "reward_model_"))


def plan(*argv, nodes=None, shell=None, dry=False):
    return make_plan(composed(*map(str, argv)), nodes or [node()], dry=dry, shell=shell or {})


def qwen_plan(*argv, **options):
    return plan("+recipe=grpo_qwen", *OFFLINE, *argv, **options)


def spelt_out(text):
    """The overrides in `text`, with `actor_rollout_ref.` put back where it is left out."""
    return [re.sub(r"^([+~]*)(actor|rollout|ref|model)\.", r"\1actor_rollout_ref.\2.", word) for word in text.split()]


# GRPO on 8 GPUs, with every size given. verl's own validation accepts most ways of breaking it.
BASE = OFFLINE + spelt_out("""
    algorithm.adv_estimator=grpo rollout.name=vllm trainer.n_gpus_per_node=8 trainer.nnodes=1 data.train_batch_size=256
    rollout.n=5 actor.ppo_mini_batch_size=64 actor.ppo_micro_batch_size_per_gpu=4
    rollout.log_prob_micro_batch_size_per_gpu=4
""")


def fixes(planned, severity="error"):
    """The fixes of a plan's problems, split into arguments as a shell would."""
    return [word for problem in planned.problems if problem.severity == severity for word in shlex.split(problem.fix)]


def refused(*argv, **options):
    with pytest.raises(Refusal) as caught:
        plan(*argv, **options).refuse_if_broken()
    return str(caught.value)


def errors(planned):
    return [problem for problem in planned.problems if problem.severity == "error"]
