"""The supervised objectives' inputs on the tuned path, against transformers' own pass over the padded batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from amdllm.patches.transformers import ATTENTION_CHOICE
from amdllm.supervised.forward import IGNORED, log_prob_sums, pair_scores
from amdllm.tuned_path.head import fuse_head
from amdllm.tuned_path.model import TunedModel
from amdllm.tuned_path.packing import packed_implementations
from tests.support.models import random_model, small_config

pytestmark = pytest.mark.integration
# Three pairs: with a long common start, with none, and with one side the start of the other.
ROWS = [[5, 6, 7, 8, 9, 10, 11], [12, 13], [20, 21, 22], [5, 6, 7, 8, 9, 30], [14, 13, 15], [20, 21, 22, 23]]


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    for module in ("kernels.choice", "tuned_path.model"):
        monkeypatch.setattr(f"amdllm.{module}.from_every_rank", lambda value: [value])


def batch():
    tokens = pad_sequence([*map(torch.tensor, ROWS)], batch_first=True)
    labels = tokens.masked_fill(tokens < 8, IGNORED)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def tuned_for(model, *parts):
    tuned = TunedModel(model.config, parts, torch.float32, torch.device("cpu"))
    if tuned.choose_mixer():
        ATTENTION_CHOICE.set(packed_implementations(model.config), model.config)
        tuned.pack(model)
        tuned.fuse_layers(model)
    tuned.fuse_head(model)
    tuned.choose_shared_prompts()
    return tuned


def with_gradients(model, values):
    weights = list(model.get_decoder().parameters())
    gradients = torch.autograd.grad(values, weights, torch.arange(1.0, 7), materialize_grads=True)
    return [values, *gradients]


@pytest.mark.parametrize("family", ["llama", "gemma4", "gpt_oss", "qwen3_5", "qwen3_vl"])
@pytest.mark.parametrize("is_pairs", [False, True])
def test_log_probabilities_and_their_gradients(family, is_pairs):
    model, inputs = random_model(family), batch()
    plain = log_prob_sums(model, tuned_for(model), inputs)
    torch.testing.assert_close(-plain.sum() / (inputs["labels"][:, 1:] != IGNORED).sum(), model(**inputs).loss)
    expected, tuned = with_gradients(model, plain), tuned_for(model, "packed_attention", "fused_head", "shared_prompts")
    actual = with_gradients(model, log_prob_sums(model, tuned, inputs, is_pairs))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=2e-3)
    assert tuned.has_head and sum(tuned.mixer.packing.lengths) == sum(map(len, ROWS)) - 7 * is_pairs


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3", "qwen3_5", "olmo3", "qwen3_moe", "gpt_oss", "gemma4"])
def test_fused_layers_take_float32_weights_in_mixed_precision(family):
    pytest.importorskip("triton")
    model = random_model(family)

    def error_with(*parts):
        tuned = tuned_for(model, *parts)
        with tuned.running(model):
            with torch.autocast("cpu", torch.float16):
                values = log_prob_sums(model, tuned, batch())
            actual = torch.cat([each.flatten() for each in with_gradients(model, values)])
        return (actual - expected).norm() / expected.norm(), tuned.path.get("layers")

    exact = with_gradients(model, log_prob_sums(model, tuned_for(model), batch()))
    expected = torch.cat([each.flatten() for each in exact])
    (plain, _), (fused, path) = error_with("packed_attention"), error_with("packed_attention", "fused_layers")
    assert path == "fused" and fused < 2 * plain


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_reward_models_scores_and_their_gradients(family):
    model = AutoModelForSequenceClassification.from_config(small_config(family, num_labels=1))
    expected = with_gradients(model, pair_scores(model, tuned_for(model), batch()))
    assert fuse_head(model)
    tuned = tuned_for(model, "packed_attention", "shared_prompts")
    torch.testing.assert_close(
        with_gradients(model, pair_scores(model, tuned, batch())), expected, rtol=1e-2, atol=2e-3
    )
    assert len(tuned.mixer.packing.lengths) == 8
