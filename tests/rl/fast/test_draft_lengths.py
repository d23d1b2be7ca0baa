from collections import Counter
from random import Random

import pytest

from amdllm.rl.fast.decoding.draft_lengths import DraftLengths


def decode(lengths, steps, requests, chance, token_cost):
    """Each draft token is accepted with `chance`. A step takes 1, and `token_cost` more for each token, with noise."""
    random, used, tokens, seconds = Random(0), Counter(), 0, 0.0
    for _ in range(steps):
        length = lengths.choose(requests)
        accepted = [
            next((place for place in range(length) if random.random() > chance), length) for _ in range(requests)
        ]
        step_s = (1 + token_cost * requests * (length + 1)) * random.uniform(0.97, 1.03)
        lengths.record(length, {request: [count + 1] for request, count in enumerate(accepted)}, step_s)
        used[length] += 1
        tokens, seconds = tokens + sum(accepted) + requests, seconds + step_s
    return used, tokens / seconds


@pytest.mark.parametrize(
    ("requests", "chance", "best"), [(2, 0.8, 7), (32, 0.6, 3), (64, 0.4, 1), (200, 0.2, 0), (8, 0.0, 0)]
)
def test_it_settles_on_the_fastest_length(requests, chance, best):
    used, _ = decode(DraftLengths(512), 1000, requests, chance, token_cost=0.004)
    assert used[best] > 850


def test_useless_drafts_cost_under_one_percent():
    _, speed = decode(DraftLengths(512), 3000, 128, 0.0, token_cost=0.004)
    assert speed > 0.99 * 128 / (1 + 0.004 * 128)


def test_drafts_that_a_slow_kernel_verifies_cost_under_three_percent_though_the_load_keeps_changing():
    lengths, seconds = DraftLengths(512), []
    for requests in [250, 120, 60, 30, 15, 7, 3] * 3:
        for _ in range(500):
            length = lengths.choose(requests)
            seconds.append(15 if length else 1)
            lengths.record(length, dict.fromkeys(range(requests), (1 + length,)), seconds[-1])
    assert 1 < sum(seconds) / len(seconds) < 1.03


def rollout_s(lengths, repeating, draft_cost):
    """128 responses of 8 to 1,024 tokens. The longest `repeating` but one accept every draft, and the others few.

    The host sets the pace: a step takes 1 whatever the batch, and `draft_cost` with drafts. A decision has six steps.
    """
    random, left, seconds = Random(0), {request: 1024 - 8 * request for request in range(128)}, 0.0

    def tokens(request, length):
        chance = 1 if 0 < request <= repeating else 0.2
        return 1 + next((place for place in range(length) if random.random() > chance), length)

    while left:
        length = lengths.choose(len(left))
        counts = {request: [tokens(request, length) for _ in range(6)] for request in left}
        lengths.record(length, counts, decision_s := 6 * (draft_cost if length else 1))
        left = {request: rest for request, count in left.items() if (rest := count - sum(counts[request])) > 0}
        seconds += decision_s
    return seconds


@pytest.mark.parametrize(("repeating", "draft_cost"), [(0, 1.6), (0, 2), (12, 1.4)])
def test_drafts_that_do_not_end_a_rollout_sooner_cost_under_three_percent(repeating, draft_cost):
    lengths = DraftLengths(512)
    assert max(rollout_s(lengths, repeating, draft_cost) for _ in range(3)) < 1.03 * 1024


def test_it_gives_up_long_drafts_though_shorter_ones_cost_as_much():
    lengths = DraftLengths(512)
    for accepts_all, best in [(True, 7), (False, 0)]:
        used = Counter()
        for _ in range(1000):
            used[length := lengths.choose(8)] += 1
            counts = {request: [1 + length * accepts_all] for request in range(8)}
            lengths.record(length, counts, 1.6 if length else 1)
        assert used[best] > 600, used


def test_it_follows_a_rollout_into_its_tail_and_back_to_a_full_batch():
    lengths = DraftLengths(512)
    for requests, best in [(250, 0), (2, 7), (250, 0)]:
        used, _ = decode(lengths, 1000, requests, 0.3 if requests > 2 else 0.8, token_cost=0.01)
        assert used[best] > 800, used


def test_a_step_never_has_more_tokens_than_its_limit():
    lengths = DraftLengths(64)
    assert max(decode(lengths, 200, 8, 0.9, token_cost=0)[0]) == 7
    assert [max(decode(lengths, 100, requests, 0.9, token_cost=0)[0]) for requests in (9, 32, 33, 100)] == [3, 1, 0, 0]
