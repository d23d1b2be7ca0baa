"""The trial must catch a model that only looks like a Llama."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama

from amdllm.tuned_path.trial import try_parts
from tests.support.models import small_config

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMDLLM_CACHE", str(tmp_path))


def around(monkeypatch, owner, change):
    plain = owner.forward
    monkeypatch.setattr(owner, "forward", lambda self, *args, **kwargs: change(plain(self, *args, **kwargs)))


def test_a_llama_passes_and_the_global_generator_is_left_alone():
    state = torch.random.get_rng_state()
    found = try_parts(small_config("llama"))
    assert (found.obstacles, found.layers) == ({}, ("RMSNorm", "SwiGLU", "rotary"))
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_shallow_model_with_a_tied_head_passes():
    sizes = {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2, "num_hidden_layers": 2}
    assert not try_parts(AutoConfig.for_model("qwen2", tie_word_embeddings=True, **sizes)).obstacles


def test_a_layer_that_mixes_tokens_rules_out_packing_and_swiglu_but_not_the_head(monkeypatch):
    around(monkeypatch, llama.LlamaMLP, lambda output: output + 0.1 * output.cumsum(1))
    found = try_parts(small_config("llama"))
    assert list(found.obstacles) == ["packed_attention"] and "SwiGLU" not in found.layers


def test_a_cap_that_the_config_does_not_name_rules_out_only_the_head(monkeypatch):
    def capped(output):
        output.logits = 30 * (output.logits / 30).tanh()
        return output

    around(monkeypatch, llama.LlamaForCausalLM, capped)
    assert list(try_parts(small_config("llama")).obstacles) == ["fused_head"]


def test_another_norm_is_left_unfused(monkeypatch):
    around(monkeypatch, llama.LlamaRMSNorm, lambda output: 1.05 * output)
    assert try_parts(small_config("llama")).layers == ("SwiGLU", "rotary")


@pytest.mark.parametrize(
    ("name", "off"),
    [
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", set()),
        ("deepseek-ai--DeepSeek-V3", set()),
        ("openai--gpt-oss-20b", set()),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct", {"packed_attention", "fused_head"}),
    ],
)
def test_published_models_are_narrowed_and_tried(name, off, samples):
    config = AutoConfig.for_model(**json.loads((samples / "hf_configs" / f"{name}.json").read_text()))
    found = try_parts(config)
    assert found.has_run and set(found.obstacles) == off and found.has_sinks == ("oss" in name)
