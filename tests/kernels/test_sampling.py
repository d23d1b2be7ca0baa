import pytest
import torch

from amdllm.kernels.sampling import SampledBatch, sample_and_verify

pytestmark = pytest.mark.integration
WIDTH = 5000  # Three blocks, of which the last is partly filled.


def batch_of(inputs, device, temperature=1.0, seeds=None, first_position=9, prompt_length=10):
    """A request's inputs are its last token, and then its draft."""
    with device:
        counts, requests = torch.tensor([0, *map(len, inputs)]), len(inputs)
        ids = torch.tensor([token for each in inputs for token in each], dtype=torch.int32)
        return SampledBatch(
            counts.cumsum(0).int(),
            torch.arange(len(ids)),
            ids,
            torch.tensor([first_position + offset for each in inputs for offset in range(len(each))]),
            torch.arange(requests),
            torch.full((requests,), prompt_length, dtype=torch.int32),
            torch.full((requests,), temperature),
            torch.tensor(seeds) if seeds else torch.arange(requests) * 7919 - 2**62,
            8,
        )


def responses(sampled):
    return [tokens[:count] for tokens, count in zip(sampled.tokens.tolist(), sampled.counts.tolist(), strict=True)]


def test_a_draft_is_kept_as_far_as_it_equals_the_greedy_tokens(device):
    likeliest = [10, 2100, 4999, 13, 20, 21, 30, 31, 40]
    logits = torch.randn(9, WIDTH + 8, device=device)[:, :WIDTH]
    logits[range(9), likeliest] = 9
    sampled = sample_and_verify(logits, logits, batch_of([[0, 10, 2100, 7], [0, 20], [0, 31], [0]], device, 0.0))
    assert responses(sampled) == [[10, 2100, 4999], [20, 21], [30], [40]]
    assert sampled.rejected.tolist() == [1, 0, 1, 0]
    kept = [0, 1, 2, 4, 5, 6, 8]
    assert sampled.row_ids[kept, 0].tolist() == [likeliest[row] for row in kept]
    torch.testing.assert_close(sampled.row_log_probs[kept, 0], logits.log_softmax(1).amax(1)[kept])


def test_a_request_that_is_still_reading_its_prompt_samples_nothing(device):
    logits = torch.randn(1, WIDTH, device=device)
    sampled = sample_and_verify(logits, logits, batch_of([[0]], device, prompt_length=11))
    assert (sampled.counts.item(), sampled.rejected.item()) == (0, 0)


def test_masked_tokens_are_never_sampled_and_other_logits_may_be_scored(device):
    raw = torch.randn(20, WIDTH, device=device).half()
    masked = torch.full((20, WIDTH), -torch.inf, device=device)
    masked[:, 4500] = -50
    sampled = sample_and_verify(masked, raw, batch_of([[0]] * 20, device))
    assert responses(sampled) == [[4500]] * 20
    torch.testing.assert_close(sampled.row_log_probs[:, 0], raw.float().log_softmax(1)[:, 4500])


def test_a_seed_gives_the_same_response_with_any_draft(device):
    torch.manual_seed(0)
    logits = torch.randn(4, WIDTH, device=device)

    def step(start, *draft):
        batch, rows = batch_of([[0, *draft]], device, seeds=[5], first_position=9 + start), slice(start, None)
        return responses(sample_and_verify(logits[rows], logits[rows], batch))[0]

    one_by_one = [token for start in range(4) for token in step(start)]
    assert step(0, *one_by_one[:3]) == one_by_one and step(1, one_by_one[1], 0) == one_by_one[1:3]


def test_tokens_follow_the_softmax_across_and_within_blocks(device):
    """Pearson's test, at a level of 0.001. The second token counts only where a draft of the likeliest was kept."""
    draws, ids = 200 if device.type == "cpu" else 20_000, [1, 2, 2048, 4000, 4999]
    chances = torch.tensor([0.45, 0.1, 0.2, 0.15, 0.1], device=device)
    logits = torch.full((2 * draws, WIDTH), -30.0, device=device)
    logits[:, ids] = chances.log()
    drawn = responses(sample_and_verify(logits, logits, batch_of([[0, ids[0]]] * draws, device)))
    for position in (0, 1):
        tokens = [each[position] for each in drawn if len(each) > position]
        counts, expected = torch.tensor([tokens.count(id_) for id_ in ids], device=device), len(tokens) * chances
        assert counts.sum() == len(tokens) and ((counts - expected) ** 2 / expected).sum() < 18.47
