"""A workload's rows as the batch that verl's trainer hands to its workers."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu


def make_batch(rows: list[dict], tokenizer: Any) -> TensorDict:
    """With GRPO's advantages. Responses are random tokens, the same in every arm."""
    samples = [sample for row in rows for sample in _group(row, tokenizer)]
    uids, prompts, responses, advantages = zip(*samples, strict=True)
    sequences = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]
    fields = {
        "uid": list(uids),
        "prompts": _nested(prompts),
        "responses": _nested(responses),
        "input_ids": _nested(sequences),
        "position_ids": _nested(torch.arange(len(sequence)) for sequence in sequences),
        "response_mask": _nested(map(torch.ones_like, responses)),
        "loss_mask": _nested(map(torch.ones_like, responses)),
        "advantages": _nested(advantages),
    }
    return tu.get_tensordict(fields)


def _group(row: dict, tokenizer: Any) -> list[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]]:
    text = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
    prompt, index = torch.tensor(tokenizer.encode(text, add_special_tokens=False)), row["extra_info"]["index"]
    rewards = torch.tensor([float(digit) for digit in row["reward_model"]["ground_truth"]])
    advantages, random = (rewards - rewards.mean()) / (rewards.std() + 1e-6), torch.Generator().manual_seed(index)
    return [
        (f"prompt{index}", prompt, torch.randint(len(tokenizer), (length,), generator=random), advantage.repeat(length))
        for length, advantage in zip(row["extra_info"]["lengths"], advantages, strict=True)
    ]


def _nested(rows: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)
