"""Collect all that a plan needs to know of a source in one pass over it."""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amdllm.data.images import added_tokens, with_image_parts
from amdllm.data.prompts import markers
from amdllm.data.records import DataError, Reading, Record, RewardInput
from amdllm.data.sources import RowSource
from amdllm.models.chat import Chat, TemplateFailure
from amdllm.models.images import ImageGrid

SAMPLES_PER_DATA_SOURCE, MAX_SAMPLED_SOURCES = 3, 1000
SINGLE_TURN = "single_turn_agent"


@dataclass(frozen=True)
class PromptSettings:
    """How the rollout turns a row into a prompt."""

    chat: Chat | None
    max_tokens: int
    default_agent: str = SINGLE_TURN
    tools: Sequence[Mapping[str, Any]] = ()  # Tool schemas. Every agent loop but the single-turn one shows them.
    image_grid: ImageGrid | None = None

    def tools_of(self, row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        if not self.tools or (row.get("agent_name") or self.default_agent) == SINGLE_TURN:
            return []
        chosen = (row.get("extra_info") or {}).get("tool_selection")
        return [tool for tool in self.tools if not chosen or tool["function"]["name"] in chosen]


@dataclass
class Survey:
    rows: int = 0
    digest: str = ""  # A hash of the rows, independent of their file format.
    prompts: array = field(default_factory=lambda: array("q"))  # A hash of each row's messages and images.
    overlong: int = 0
    longest: tuple[int, str] = (0, "")  # The tokens and the place of the longest overlong prompt.
    samples: dict[str, list[RewardInput]] = field(default_factory=dict)  # By `data_source`.
    plain_sources: set[str] = field(default_factory=set)
    agents: dict[str | None, str] = field(default_factory=dict)  # The first place of each `agent_name`.
    media: dict[str, str] = field(default_factory=dict)  # The first place of images, videos and audio.
    has_text_prompts: bool = False
    has_numeric_truths: bool = False
    is_verls: bool = False  # verl can read the source as it is.
    stored_columns: str = ""  # The file's column names and types, if `is_verls`.
    notes: list[str] = field(default_factory=list)


def survey(source: RowSource, prompting: PromptSettings) -> Survey:
    from amdllm.data.readers.parquet import has_json, in_batches, stored_columns

    found, digest, reading = Survey(), hashlib.sha256(), source.reading
    for batch in in_batches(source):
        found.rows += len(batch)
        for row in batch:
            fields = row.fields
            media = {column: fields[column] for column in markers(reading) if fields.get(column)}
            digest.update(_encoded(fields))
            prompt_hash = hashlib.sha256(_encoded([fields[reading.prompt_key], media])).digest()
            found.prompts.append(int.from_bytes(prompt_hash[:7]))
            found.agents.setdefault(str(fields["agent_name"]) if fields.get("agent_name") else None, row.place)
            found.media = dict.fromkeys(media, row.place) | found.media
            _add_sample(found.samples, row, fields[reading.prompt_key])
        if prompting.chat:
            _count_overlong(found, batch, reading, prompting.chat, prompting)
    found.digest, found.notes, found.plain_sources = digest.hexdigest(), list(source.notes), source.plain_sources
    found.has_text_prompts, found.has_numeric_truths = source.has_text_prompts, source.has_numeric_truths
    found.is_verls = source.is_verls and not has_json(source.files[0])
    if found.is_verls:
        found.stored_columns = stored_columns(source.files[0])
    return found


def _as_text(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(sort_keys=True, default=_as_text).encode


def _encoded(value: Any) -> bytes:
    return _encode(value).encode()


def _add_sample(samples: dict[str, list[RewardInput]], row: Record, prompt: list[Any]) -> None:
    name = row.fields["data_source"]
    if len(samples.get(name, ())) < SAMPLES_PER_DATA_SOURCE and (name in samples or len(samples) < MAX_SAMPLED_SOURCES):
        truth, extra_info = row.fields["reward_model"]["ground_truth"], row.fields.get("extra_info") or {}
        samples.setdefault(name, []).append(RewardInput(row.place, name, truth, extra_info, prompt))


def _count_overlong(
    found: Survey, batch: list[Record], reading: Reading, chat: Chat, prompting: PromptSettings
) -> None:
    to_tokenize = []
    for row in batch:
        variables = {"tools": tools} if (tools := prompting.tools_of(row.fields)) else {}
        messages, grid = row.fields[reading.prompt_key], prompting.image_grid
        images = row.fields.get(reading.image_key) if grid else None
        try:
            text = chat.render(with_image_parts(messages) if images else messages, True, **variables)
            chat.require_every_message(messages, True, 0, **variables)
        except TemplateFailure as cause:
            raise DataError(row.place, f"is refused by the model's chat template: {str(cause).rstrip('.')}") from None
        of_images = added_tokens(images, grid, row.place) if images and grid else 0
        # ASCII text has at most one token per character, and one more after each special token.
        if not text.isascii() or len(text) + text.count(">") + 1 + of_images > prompting.max_tokens:
            to_tokenize.append((row.place, text, of_images))
    counts = chat.tokenizer.count_tokens([text for _, text, _ in to_tokenize])
    for (place, _, of_images), of_text in zip(to_tokenize, counts, strict=True):
        tokens = of_text + of_images
        if tokens > prompting.max_tokens:
            found.overlong += 1
            found.longest = max(found.longest, (tokens, place))
