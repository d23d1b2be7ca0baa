import pytest
import torch

from amdllm.kernels.drafts import draft_tokens, reference_drafts

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("propose", [draft_tokens, reference_drafts])
@pytest.mark.parametrize(
    ("own", "sibling", "draft"),
    [
        pytest.param("abXYZ.bUVW.ab", "", "XYZ", id="the longest match wins"),
        pytest.param("aXYZ.aUVW-a", "", "UVW", id="the latest of equal matches wins"),
        pytest.param("bXYZ.ab", "abUVW", "UVW", id="a sibling's longer match wins"),
        pytest.param("abXYZ.ab", "abUVW", "XYZ", id="its own text wins a tie"),
        pytest.param("-abab", "", "aba", id="a repetition goes on"),
        pytest.param("abc", "abc", "ccc", id="a sibling's last token has no continuation"),
        pytest.param("a", "", "aaa", id="one token"),
    ],
)
def test_a_draft_continues_an_earlier_match(own, sibling, draft, propose, device):
    with device:
        tokens = torch.tensor([list(text.ljust(16, own[-1]).encode()) for text in (sibling, own)], dtype=torch.int32)
        lengths, sources = torch.tensor([len(sibling), len(own)], dtype=torch.int32), torch.tensor([[1, -1, 0]])
    assert bytes(propose(tokens, lengths, sources, 3)[0].tolist()).decode() == draft


@pytest.mark.parametrize(("vocabulary", "count"), [(2, 7), (6, 4), (3000, 1)])
def test_the_kernel_equals_the_reference_over_several_blocks(vocabulary, count, device):
    torch.manual_seed(0)
    with device:
        tokens = torch.randint(vocabulary, (6, 2500), dtype=torch.int32)
        lengths = torch.tensor([2500, 1025, 1026, 3, 700, 2049], dtype=torch.int32)
        sources = torch.tensor([[0, 1, 2], [1, 0, 2], [3, 5, -1], [5, -1, 3], [4, -1, -1]])
    assert torch.equal(draft_tokens(tokens, lengths, sources, count), reference_drafts(tokens, lengths, sources, count))
