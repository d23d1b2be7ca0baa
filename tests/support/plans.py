"""Plans for machines that the tests describe. Nothing here runs on, or reports as, that hardware."""

from functools import cache

import pytest

from amdllm.config.compose import compose_job
from amdllm.hardware.node import Node
from amdllm.planning.plan import make_plan
from amdllm.problems import Refusal
from tests.support.inputs import described_model, sums

VERSIONS = {"python": "3.12.3", "torch": "2.12.0", "verl": "0.9.0", "ray": "2.58.0", "vllm": "0.27.0", "amdsmi": "26.0"}
# What keeps a GPU recipe away from the hub.
DATA = [f"data.train_files={sums(2048)}", f"data.val_files={sums(8)}"]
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


@cache
def composed(*words):
    """Composing takes a second, and planning changes only a copy."""
    return compose_job(words)


def plan(*words, nodes=None, shell=None, dry=False):
    return make_plan(composed(*map(str, words)), nodes or [node()], dry=dry, shell=shell or {})


def qwen_plan(*words, **options):
    return plan("+recipe=grpo_qwen", *OFFLINE, *words, **options)


def refused(*words, **options):
    with pytest.raises(Refusal) as caught:
        plan(*words, **options).refuse_if_broken()
    return str(caught.value)
