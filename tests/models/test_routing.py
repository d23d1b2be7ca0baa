import pytest
import torch

from amdllm.generation.engine import GenerationRequest, generate
from amdllm.models.routing import choosing_experts
from amdllm.models.size import model_size
from tests.support.models import random_model

TOKENS = torch.arange(2, 12)[None]
FAMILIES = {name: {} for name in ("granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe")}
FAMILIES["gpt_oss"] = {"num_local_experts": 8, "num_experts_per_tok": 2}


def routes_of(model, tokens):
    seen = {}
    with choosing_experts(model, model_size(model.config.to_dict()), lambda layer, _, own: seen.setdefault(layer, own)):
        logits = model(tokens).logits
    return logits, torch.stack([seen[layer] for layer in sorted(seen)], dim=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_experts_that_are_named_work_and_the_router_still_learns(family):
    model = random_model(family, **FAMILIES[family])
    size, (plain, own) = model_size(model.config.to_dict()), routes_of(model, TOKENS)
    assert own.shape == (10, 2, 2) and torch.equal(plain, model(TOKENS).logits)
    with choosing_experts(model, size, lambda layer, *_: own[:, layer].flip(-1)):
        torch.testing.assert_close(model(TOKENS).logits, plain, rtol=1e-4, atol=1e-4)

    with choosing_experts(model, size, lambda *_: torch.tensor([[3, 1]] * 10)):
        model(TOKENS, labels=TOKENS).loss.backward()
    by_expert = [weight for weight in model.parameters() if len(weight) == size.experts and weight.dim() > 1]
    learning = [weight.grad.flatten(1).any(1).nonzero()[:, 0].tolist() for weight in by_expert]
    assert all(rows == [1, 3] for weight, rows in zip(by_expert, learning, strict=True) if weight.dim() == 3)
    assert all({1, 3} <= set(rows) for rows in learning) and any(weight.dim() == 2 for weight in by_expert)


def test_the_cpu_sampler_returns_the_routing_of_every_token_that_it_ran():
    model = random_model("qwen3_moe").eval()
    prompts = {(5, 6, 7, 8): 2, (9,): 5, (5, 6): 3}
    requests = [GenerationRequest(prompt, count, seed=count, wants_routes=True) for prompt, count in prompts.items()]
    for prompt, completion in zip(prompts, generate(model, requests), strict=True):
        _, expected = routes_of(model, torch.tensor([[*prompt, *completion.token_ids[:-1]]]))
        assert torch.equal(torch.cat(completion.routes).long(), expected)
