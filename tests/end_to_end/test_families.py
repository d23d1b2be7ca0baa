"""A hybrid with a vision tower, and other current families, through every command that takes a model."""

import json

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.commands import run, train
from tests.support.models import random_model, write_tokenizer
from tests.support.plans import spelt_out
from tests.support.serving import starting

pytestmark = pytest.mark.modes


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss", "deepseek_v3"])
def test_sft_then_rl_then_export_evaluation_and_serving(family, tmp_path):
    write_tokenizer(start := tmp_path / "start", family)
    # Gemma 4's own cap. The small model's is so low that its policy would stay nearly uniform.
    model = random_model(family, **{"final_logit_softcapping": 30.0} if family == "gemma4" else {})
    model.save_pretrained(start)
    if has_tower := hasattr(model.config, "vision_config"):
        (start / "preprocessor_config.json").write_text("{}")

    done = run("sft", "+recipe=sft_tiny", f"model={start}", f"run.dir={tmp_path}/sft", "output=json")
    assert done.returncode == 0, done.stderr
    fitted = json.loads(done.stdout)
    assert fitted["validation"]["loss"] < fitted["validation_before"]["loss"] / 2

    steps = spelt_out("trainer.total_training_steps=8 trainer.save_freq=8 actor.optim.lr=5e-4")
    rl = train(tmp_path / "rl", "+recipe=grpo_tiny", f"model={tmp_path}/sft", *steps)
    rewards, path = rl.series("critic/score/mean"), rl.workers("trainer")[0]["engines"]["policy"]["path"]
    assert max(rewards[-3:]) > rewards[0] + 0.1 and max(rl.series("training/rollout_logprob_gap")) < 1e-3
    assert (path["head"], path["prompts"]) == ("fused", "shared")

    assert run("export", rl.folder, "--step", "8", "--out", tmp_path / "out").returncode == 0
    for folder in (tmp_path / "sft/model", rl.folder / "model", tmp_path / "out/model"):
        assert load_file(folder / "model.safetensors").keys() == load_file(start / "model.safetensors").keys()
        assert (folder / "preprocessor_config.json").exists() == has_tower
    evaluated = json.loads(run("evaluate", rl.folder, "--json", "--samples", "2").stdout)
    assert [each["failed"] for each in evaluated["models"]] == [0, 0]

    with starting(tmp_path / "serve", f"model={rl.folder}", "platform=cpu", "serve.name=mine") as server:
        asking, create = [{"role": "user", "content": "the sky"}], server.connect().client.chat.completions.create
        served = create(model="mine", messages=asking, temperature=0, max_tokens=3).choices[0].message.content
    tokenizer, trained = (kind.from_pretrained(rl.folder / "model") for kind in (AutoTokenizer, type(model)))
    prompt = tokenizer.apply_chat_template(asking, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    greedy = trained.generate(prompt, do_sample=False, max_new_tokens=3, eos_token_id=tokenizer.eos_token_id)
    assert served.split() == tokenizer.decode(greedy[0, prompt.shape[1] :], skip_special_tokens=True).split() != []
