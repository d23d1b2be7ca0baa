"""A group's responses on one replica, through verl's own client and load balancer."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from verl.workers.rollout.llm_server import GlobalRequestLoadBalancer, LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from amdllm.rl.fast.affinity import keep_groups_together, may_keep_groups_together

REPLICAS, GROUP, RESPONSE_TOKENS, MAX_TOKENS = 4, 4, 10, 100


class AsActor:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        async def call(kwargs):
            await asyncio.sleep(0)
            result = getattr(self.target, name)(**kwargs)
            return await result if asyncio.iscoroutine(result) else result

        return SimpleNamespace(remote=lambda **kwargs: asyncio.ensure_future(call(kwargs)))


class Replica:
    def __init__(self, number):
        self.number = number

    async def generate(self, **_):
        await asyncio.sleep(0.01)
        return TokenOutput(token_ids=[self.number] * RESPONSE_TOKENS)


def config(prompts=64, **rollout):
    rollout = {"name": "vllm", "enable_prefix_caching": True} | rollout
    return OmegaConf.create({"data": {"train_batch_size": prompts}, "actor_rollout_ref": {"rollout": rollout}})


@pytest.fixture
def step():
    balancer = GlobalRequestLoadBalancer({str(number): AsActor(Replica(number)) for number in range(REPLICAS)})
    client = LLMServerClient(config(), AsActor(balancer))
    keep_groups_together(SimpleNamespace(llm_client=client, rollout_config=SimpleNamespace(response_length=MAX_TOKENS)))

    async def replicas_of(name, prompt, turns):
        prompts = [prompt + [turn] * turn for turn in range(turns)]
        outputs = [await client.generate(request_id=name, prompt_ids=each, sampling_params={}) for each in prompts]
        return {output.token_ids[0] for output in outputs}

    async def run(name, prompt_tokens, turns):
        groups = [
            asyncio.gather(*(replicas_of(f"{name}-{row}-{n}", [row] * prompt_tokens, turns) for n in range(GROUP)))
            for row in range(8)
        ]
        return [set().union(*group) for group in await asyncio.gather(*groups)]

    return lambda name, prompt_tokens, turns=1: asyncio.run(run(name, prompt_tokens, turns))


def test_every_turn_of_a_group_with_a_long_prompt_goes_to_one_replica(step):
    groups = step("first", 3 * MAX_TOKENS, turns=2)
    assert Counter(map(tuple, groups)) == {(replica,): 2 for replica in range(REPLICAS)}


def test_a_prompt_is_long_in_relation_to_the_responses_so_far(step):
    assert all(len(group) > 1 for group in step("first", 3 * RESPONSE_TOKENS))
    assert all(len(group) == 1 for group in step("second", 3 * RESPONSE_TOKENS))
    assert all(len(group) > 1 for group in step("third", 2 * RESPONSE_TOKENS))


def test_few_groups_and_the_users_own_routing_stay_with_verls_rule():
    others = (
        config(63),
        config(full_determinism=True),
        config(router_config_path="a"),
        config(enable_prefix_caching=False),
    )
    assert may_keep_groups_together(config(), REPLICAS) and not may_keep_groups_together(config(), 1)
    assert not any(may_keep_groups_together(each, REPLICAS) for each in others)
