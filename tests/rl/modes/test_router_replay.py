"""A mixture of experts whose rollout rounds to bfloat16, with and without routing replay."""

import json
from statistics import fmean

import pytest

from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from tests.support.commands import run, train
from tests.support.plans import spelt_out

pytestmark = pytest.mark.modes
MODEL = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODEL |= {"initializer_range": 0.2, "norm_topk_prob": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    write_tiny_model((scratch := tmp_path_factory.mktemp("replay")) / "model", WORDS, MODEL)
    argv = spelt_out(f"""
        +recipe=grpo_tiny model={scratch}/model rollout.dtype=bfloat16 trainer.total_training_steps=3
        data.max_response_length=24 trainer.val_before_train=false model.enable_gradient_checkpointing=true
    """)
    return train(scratch / "replayed", *argv, "+mode=router_replay"), train(scratch / "plain", *argv)


def test_replay_at_least_halves_the_kl_between_rollout_and_trainer(runs):
    replayed, plain = (fmean(each.series("rollout_corr/k3_kl")) for each in runs)
    print(replayed, plain)
    assert replayed < plain / 2
    assert [each.workers("trainer")[0]["engines"]["policy"]["path"].get("routing") for each in runs] == [
        "replayed",
        None,
    ]


def test_tune_takes_its_sizes_from_the_runs_workload(runs):
    folder = runs[1].folder
    argv = [f"model={folder.parent}/model", f"tune.workload={folder}", "tune.dry_run=true", "platform=mi300x"]
    described = json.loads(run("tune", *argv, "output=json").stdout)
    largest = max(map(int, runs[1].json("workload.json")["forward"]))
    assert largest / 1.5 < described["training_tokens"][-1] < largest * 1.5
