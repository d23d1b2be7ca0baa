"""A workload that replays recorded responses, so that drafts are accepted as often as on real text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from amdllm.data.records import DataError, Reading
from amdllm.data.sources import RowSource
from benchmarks.step.workloads import MINI_BATCHES, Workload

RESPONSES = 64  # In a step.
WARM_UP_TOKENS = 1024  # Of each response in the first step, which is not timed.
PROMPT_MARGIN = 256  # The plan counts with tokenizer.json, and transformers splits a random Qwen's text in Qwen's way.


class Group(NamedTuple):
    text: str
    prompt: list[int]
    responses: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class Replayed(Workload):
    """Rows go round the groups. Each row has its own permutation of token ids, so that no text drafts for its copy."""

    groups: list[Group]

    @classmethod
    def of(cls, name: str, groups: list[Group]) -> "Replayed":
        samples = len(groups[0].responses)
        return cls(
            name,
            prompts=max(RESPONSES // samples // MINI_BATCHES, 1) * MINI_BATCHES,
            samples=samples,
            prompt_tokens=None,
            prompt_limit=max(len(group.prompt) for group in groups) + PROMPT_MARGIN,
            has_kl_loss=False,
            has_ties=False,
            response_limit=max(len(response) for group in groups for response in group.responses),
            groups=groups,
        )

    def lengths(self, index: int) -> list[int]:
        return [len(response) for response in self._group(index).responses]

    def prompt(self, index: int, questions: list[str], tokenizer: Any) -> str:
        return self._group(index).text

    def row(self, index: int, questions: list[str], tokenizer: Any) -> dict:
        group, row = self._group(index), super().row(index, questions, tokenizer)
        special = set(tokenizer.all_special_ids)
        plain = [id_ for id_ in range(len(tokenizer)) if id_ not in special]
        renamed = dict(zip(plain, self._random("ids", index).sample(plain, len(plain)), strict=True))
        prompt, *responses = ([renamed.get(id_, id_) for id_ in ids] for ids in (group.prompt, *group.responses))
        row["extra_info"] |= {"prompt_ids": prompt, "response_ids": responses}
        return row

    def _group(self, index: int) -> Group:
        group, limit = self.groups[index % len(self.groups)], WARM_UP_TOKENS if index < self.prompts else None
        return group._replace(responses=[response[:limit] for response in group.responses])


def read_groups(file: Path, tokenizer: Any) -> list[Group]:
    try:
        records, groups = list(RowSource(str(file), Reading()).records()), []
    except DataError as cause:
        raise SystemExit(str(cause)) from None
    for record in records:
        match record.fields:
            case {"prompt": str(text), "responses": [_, _, *_] as responses} if all(map(_is_text, responses)):
                messages = [{"role": "user", "content": text}]
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
                prompt_ids, *ids = tokenizer([prompt, *responses], add_special_tokens=False)["input_ids"]
                groups.append(Group(text, prompt_ids, ids))
            case _:
                raise SystemExit(f"{record.place}: a row needs a `prompt`, and two or more texts in `responses`.")
    if len({len(group.responses) for group in groups}) != 1:
        raise SystemExit(f"{file} needs the same number of `responses` in each row.")
    return groups


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)
