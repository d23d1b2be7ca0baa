"""DPO's loss and gradients beside TRL's, and TRL's own reward functions. `make test-peers` runs these."""

import json

import pytest
import torch
import trl

from tests.support.commands import run
from tests.support.models import random_model
from tests.support.supervised import train_here, write_chat_model, write_rows

# TRL also scores what follows a response's end-of-turn token, so this template has nothing there.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIRS = [
    {
        "prompt": [{"role": "user", "content": f"What is {n} and {n}?"}],
        "chosen": [{"role": "assistant", "content": f"It is {2 * n}" + "!" * n}],
        "rejected": [{"role": "assistant", "content": f"It is not {n}"}],
    }
    for n in range(4)
]


def test_dpo_takes_the_steps_that_trl_takes(tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer

    model = write_chat_model(tmp_path / "model", TEMPLATE)
    shared = {"learning_rate": 1e-3, "max_steps": 5, "warmup_steps": 0, "per_device_train_batch_size": 2}
    argv = [f"model={model}", f"data.train_files={write_rows(tmp_path / 'pairs.jsonl', PAIRS)}", "data.val_files=null"]
    argv += [
        "fit.held_out=0",
        "fit.batch_size=4",
        "fit.beta=0.3",
        *(f"fit.args.{key}={value}" for key, value in shared.items()),
    ]
    ours, _ = train_here("dpo", tmp_path / "ours", *argv)

    settings = trl.DPOConfig(
        tmp_path / "theirs", **shared, gradient_accumulation_steps=2, beta=0.3, logging_steps=1, use_cpu=True,
        bf16=False, model_init_kwargs={"dtype": torch.float32}, save_strategy="no", report_to=[],
    )  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(model)
    theirs = trl.DPOTrainer(
        str(model), args=settings, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    theirs.train()

    logged = [row for row in theirs.state.log_history if "loss" in row]
    assert ours.series("train/loss")[-1] < 0.3
    for name in ("loss", "grad_norm"):
        assert ours.series(f"train/{name}") == pytest.approx([row[name] for row in logged], rel=1e-3)


def test_trls_own_reward_functions_work_as_they_are(tmp_path):
    prompt = [{"role": "user", "content": "Half of 1?"}]
    rows = [{"prompt": prompt, "solution": "$\\frac12$", "response": f"\\boxed{{{text}}}"} for text in ("0.5", "2")]
    done = run(
        "score", write_rows(tmp_path / "rows.jsonl", rows), "--scorer", "pkg://trl.rewards:accuracy_reward", "--json"
    )
    assert [row["score"] for row in json.loads(done.stdout)] == [1, 0], done.stderr


def test_verl_builds_a_model_although_this_trl_has_no_value_head():
    import verl  # noqa: F401 (It loads amdllm's plugin.)
    from verl.models.transformers.monkey_patch import apply_monkey_patch

    assert not hasattr(trl, "AutoModelForCausalLMWithValueHead")
    apply_monkey_patch(random_model("llama"), use_remove_padding=False)
