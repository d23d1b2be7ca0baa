"""GRPO with LoRA on the card, with vLLM given the adapter and given merged weights."""

from importlib.metadata import version

import pytest
import torch
import yaml
from safetensors.torch import load_file

from amdllm.core.config.workarounds import version_is_in
from tests.support.commands import train
from tests.support.gpu_engines import engine_overrides
from tests.support.plans import spelt_out

pytestmark = pytest.mark.gpu
OVERRIDES = """
    +recipe=grpo_tiny +mode=lora platform=auto trainer.n_gpus_per_node=1
    actor.use_kl_loss=true actor.optim.lr=5e-3
"""
WAYS = {
    # Beside peft 0.21, the plan would merge FSDP1's adapter.
    "adapter": "actor.strategy=fsdp2" if version_is_in(version("peft"), "==0.21.*") else "",
    "merged": "model.lora.merge=true actor.strategy=fsdp2 rollout.enforce_eager=true",
}


@pytest.fixture(scope="module", params=WAYS)
def run(request, tmp_path_factory):
    if request.param == "adapter" and version("verl") == "0.9.0":
        pytest.skip("workarounds.merged_lora applies")
    run = train(tmp_path_factory.mktemp("lora"), *spelt_out(f"{OVERRIDES} {WAYS[request.param]}"), *engine_overrides())
    roles = yaml.safe_load((run.folder / "config.yaml").read_text())["actor_rollout_ref"]
    assert roles["rollout"]["name"] == "vllm" and roles["model"]["lora"]["merge"] == (request.param == "merged")
    return run


def test_it_learns_and_vllm_samples_with_the_adapter(run):
    first, last = run.first_and_last_reward()
    assert last > first + 0.15
    assert max(run.series("training/rollout_probs_diff_mean")) < 0.02
    start, *_, end = run.series("actor/kl_loss")
    assert start < 1e-3 and end > 0.1


def test_the_model_differs_from_its_base_only_by_the_merged_adapter(run):
    base, final = (load_file(run.folder / name / "model.safetensors") for name in ("inputs/model", "model"))
    assert final.keys() == base.keys()
    changed = {name for name in base if not final[name].equal(base[name].to(torch.bfloat16))}
    assert changed == {name for name in base if name.endswith("_proj.weight")}
