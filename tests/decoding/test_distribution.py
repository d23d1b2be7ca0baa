"""With real weights, speculation samples the policy's distribution. AMDLLM_TEST_MODEL may name a copy of the model."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
MODEL = os.environ.get("AMDLLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTIONS = [
    f"A shop sells {7 + n} pens a day at {3 + n % 5} coins each. What does it earn in a week?" for n in range(16)
]
SIBLINGS, TOKENS = 8, 400
CRITICAL = 1.95  # Of the Kolmogorov-Smirnov statistic, at a level of 0.001.


@pytest.fixture(scope="module")
def engine(start_engine):
    options = {"dtype": "float16", "kv_cache_memory_bytes": 2**31, "max_num_seqs": 128, "max_model_len": 1024}
    with start_engine(MODEL, 512, attention_backend="TRITON_ATTN", **options) as started:
        yield started


@pytest.fixture(scope="module")
def policy():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).cuda()


@pytest.fixture(scope="module")
def prompts():
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(SIBLINGS)]
    return AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def chances_of(policy, prompt, response, top_p=1.0):
    """Each position's chances in falling order, and the place of its token among them."""
    ids = torch.tensor([*prompt, *response.token_ids], device="cuda")
    chances, order = policy(ids[None]).logits[0, len(prompt) - 1 : -1].softmax(-1).sort(descending=True)
    chances = chances * (chances.cumsum(-1) - chances < top_p) if top_p < 1 else chances
    return chances / chances.sum(-1, keepdim=True), (order == ids[len(prompt) :, None]).int().argmax(-1, keepdim=True)


def compare(policy, prompts, responses, top_p):
    """A token's cumulative chance, spread over its own, is uniform and independent if the sampler is right."""
    torch.manual_seed(0)
    uniforms, gaps = [], []
    for prompt, response in zip(prompts, responses, strict=True):
        chances, place = chances_of(policy, prompt, response, top_p)
        own = chances.gather(1, place)[:, 0]
        uniforms.append(chances.cumsum(-1).gather(1, place)[:, 0] - torch.rand_like(own) * own)
        returned = [each[token].logprob for token, each in zip(response.token_ids, response.logprobs, strict=True)]
        gaps.append((own.log() - own.new_tensor(returned))[own > 0].abs())
    drawn = torch.cat(uniforms).sort().values
    distance = (drawn - torch.linspace(0, 1, len(drawn), device="cuda")).abs().max().item()
    return distance * len(drawn) ** 0.5, torch.cat(gaps).mean().item(), len(drawn)


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1.0, 1.0), (1.0, 0.8), (0.97, 1.0)], ids=["plain", "top-p", "biased"]
)
def test_tokens_follow_the_policy_and_a_small_bias_is_caught(temperature, top_p, engine, policy, prompts):
    engine.draft(lambda requests: 3 if requests > 64 else 7)
    responses = engine.generate(prompts, temperature=temperature, top_p=top_p, max_tokens=TOKENS, ignore_eos=True)
    _, drafted, accepted = engine.take_counts()
    statistic, gap, tokens = compare(policy, prompts, responses, top_p)
    print(f"{tokens} tokens, {accepted} of {drafted} drafts accepted: statistic {statistic:.2f}, gap {gap:.4f}")
    assert accepted > tokens / 20
    assert (statistic < CRITICAL and gap < 0.01) if temperature == 1 else statistic > CRITICAL


def test_greedy_tokens_are_the_likeliest_but_for_ties(engine, policy, prompts):
    engine.draft(lambda requests: 7)
    for prompt, response in zip(
        prompts[::SIBLINGS], engine.generate(prompts[::SIBLINGS], temperature=0, max_tokens=TOKENS), strict=True
    ):
        chances, place = chances_of(policy, prompt, response)
        assert (chances[:, :1] / chances.gather(1, place)).max() < 1.1
