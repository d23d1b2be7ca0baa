"""Tokens per decode step that drafts from a response's own text and its siblings' would give, on recorded responses.

    python -m benchmarks.drafts RESPONSES.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Each row has a `prompt` and its `responses`. They are replayed side by side, so a sibling offers only the text that it
has reached. A draft is deterministic, so replaying sampled text gives its true acceptance at that text's temperature.
The count includes the token that the policy samples after the accepted ones. It is not a speed-up, since verifying
costs more than decoding. A GPU uses the Triton kernel, and a CPU its reference.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from amdllm.kernels.drafts import draft_tokens, reference_drafts
from benchmarks.step.recorded import Group, read_groups


def tokens_per_step(groups: list[Group], count: int, uses_siblings: bool, device: torch.device) -> float:
    propose = reference_drafts if device.type == "cpu" else draft_tokens
    size = len(groups[0].responses)
    with device:
        texts = [torch.tensor(group.prompt + response) for group in groups for response in group.responses]
        tokens, ends = pad_sequence(texts, batch_first=True).int(), torch.tensor([len(text) for text in texts])
        starts = torch.tensor([len(group.prompt) + 1 for group in groups]).repeat_interleave(size)  # After prefill.
        slots, ahead = torch.arange(len(texts))[:, None], torch.arange(count)
        sources = slots - slots % size + (slots + torch.arange(size if uses_siblings else 1)) % size
    lengths, steps = starts.int(), 0
    while len(live := (lengths < ends).nonzero()[:, 0]):
        coming = tokens[live[:, None], (lengths[live, None] + ahead).clamp(max=tokens.shape[1] - 1)]
        accepted = (propose(tokens, lengths, sources[live], count) == coming).cumprod(dim=1).sum(dim=1)
        lengths[live] = (lengths[live] + accepted + 1).minimum(ends[live]).int()
        steps += len(live)
    return int((ends - starts).sum()) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("responses", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 3, 7], help="draft tokens in a step")
    given = parser.parse_args()
    recorded = read_groups(given.responses, AutoTokenizer.from_pretrained(given.tokenizer))
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for drafted in given.counts:
        alone, together = (tokens_per_step(recorded, drafted, siblings, place) for siblings in (False, True))
        print(f"{drafted} drafted: {alone:.2f} tokens a step from its own text, {together:.2f} with its siblings'")
