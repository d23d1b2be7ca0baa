"""The run's rows as tokens. Each is tokenized when it is needed, by the tokenizer that vLLM will use."""

from pathlib import Path
from typing import Any

import torch
from pyarrow import feather
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100  # The label that transformers' loss passes over.
Example = dict[str, Any]


def as_served(tokenizer: Any, text: str) -> list[int]:
    """verl's reward loop takes a leading BOS off the text, and vLLM's /classify adds the special tokens."""
    return tokenizer(text.removeprefix(tokenizer.bos_token or ""))["input_ids"]


class _Rows(torch.utils.data.Dataset):
    def __init__(self, path: Path, tokenizer: Any, pad: int) -> None:
        self._table, self._tokenizer, self._pad = feather.read_table(path, memory_map=True), tokenizer, pad

    def __len__(self) -> int:
        return len(self._table)

    def _row(self, index: int) -> dict[str, Any]:
        return self._table.slice(index, 1).to_pylist()[0]

    def _inputs(self, texts: list[list[int]]) -> dict[str, torch.Tensor]:
        masks = [[1] * len(tokens) for tokens in texts]
        return {"input_ids": _padded(texts, self._pad), "attention_mask": _padded(masks, 0)}


class Demonstrations(_Rows):
    def __getitem__(self, index: int) -> Example:
        row = self._row(index)
        encoded = self._tokenizer(row["text"], add_special_tokens=False, return_offsets_mapping=True)
        labels = [
            token
            if any(max(begin, first) < min(max(end, begin + 1), last) for first, last in row["spans"])
            else IGNORED
            for token, (begin, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]
        return {"input_ids": encoded["input_ids"], "labels": labels}

    def collate(self, examples: list[Example]) -> dict[str, torch.Tensor]:
        labels = _padded([example["labels"] for example in examples], IGNORED)
        return self._inputs([example["input_ids"] for example in examples]) | {"labels": labels}


class Preferences(_Rows):
    def __getitem__(self, index: int) -> Example:
        row = self._row(index)
        chosen, rejected = (as_served(self._tokenizer, row[side]) for side in ("chosen", "rejected"))
        return {"input_ids": chosen, "rejected": rejected, "prompt": row["prompt"]}

    def collate(self, examples: list[Example]) -> dict[str, torch.Tensor]:
        """The chosen texts, and then the rejected."""
        texts = [example[side] for side in ("input_ids", "rejected") for example in examples]
        return self._inputs(texts) | {"prompts": torch.tensor([example["prompt"] for example in examples])}


def _padded(rows: list[list[int]], value: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=value)
