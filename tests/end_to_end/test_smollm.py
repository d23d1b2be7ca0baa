import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

from tests.support.commands import train

pytestmark = pytest.mark.long


def test_grpo_smollm_takes_two_steps_on_gsm8k(samples, tmp_path):
    if not isinstance(try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), str):
        pytest.skip("SmolLM2-135M-Instruct is not in the hub's cache")
    data = [f"data.train_files={samples}/gsm8k/train.jsonl", f"data.val_files={samples}/gsm8k/test.jsonl"]
    run = train(tmp_path, "+recipe=grpo_smollm", "platform=cpu", *data, "trainer.val_before_train=false")

    gaps = run.series("training/rollout_probs_diff_max")
    assert len(gaps) == 2 and max(gaps) < 1e-3
    assert len(run.series("reward/format/mean")) == len(run.series("reward/acc/mean")) == 2
    assert len(run.series("val-core/openai/gsm8k/acc/mean@1")) == 1
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() == 134_515_008
