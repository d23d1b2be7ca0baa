"""One pass over a source, for all that a plan needs to know of it."""

from dataclasses import dataclass, field

from amdllm.data.records import DataError, Record, Sample
from amdllm.data.sources import Source
from amdllm.models.chat import Chat, TemplateFailure

SAMPLES_OF_A_SOURCE, MOST_SAMPLED_SOURCES = 3, 1000


@dataclass
class Survey:
    rows: int = 0
    overlong: int = 0
    longest: tuple[int, str] = (0, "")  # The tokens and the place of the longest overlong prompt.
    samples: dict[str, list[Sample]] = field(default_factory=dict)  # By `data_source`.
    plain_sources: set[str] = field(default_factory=set)
    is_verls: bool = False  # verl can read the source as it is.
    stored_columns: str = ""  # If so, their names and types in the file.
    schema: bytes = b""  # Arrow's, serialised, so that a cached survey loads without pyarrow.
    notes: list[str] = field(default_factory=list)


def survey(source: Source, chat: Chat | None, most_tokens: int) -> Survey:
    import pyarrow

    from amdllm.data.parquet import as_table, in_batches, stored_columns

    found, schema = Survey(), pyarrow.schema([])
    for batch in in_batches(source):
        _, schema = as_table(batch, schema)
        found.rows += len(batch)
        for row in batch:
            _sample(found.samples, row)
        if chat:
            _count_overlong(found, batch, source.reading.prompt_key, chat, most_tokens)
    found.schema, found.notes = schema.serialize().to_pybytes(), list(source.notes)
    found.plain_sources, found.is_verls = source.plain_sources, source.is_verls
    if found.is_verls:
        found.stored_columns = stored_columns(source.files[0])
    return found


def _sample(samples: dict[str, list[Sample]], row: Record) -> None:
    name = row.fields["data_source"]
    if len(samples.get(name, ())) < SAMPLES_OF_A_SOURCE and (name in samples or len(samples) < MOST_SAMPLED_SOURCES):
        truth, extra_info = row.fields["reward_model"]["ground_truth"], row.fields.get("extra_info") or {}
        samples.setdefault(name, []).append(Sample(row.place, name, truth, extra_info))


def _count_overlong(found: Survey, batch: list[Record], prompt_key: str, chat: Chat, most_tokens: int) -> None:
    unsure = []
    for row in batch:
        try:
            text = chat.render(row.fields[prompt_key])
        except TemplateFailure as cause:
            raise DataError(row.place, f"is refused by the model's chat template: {str(cause).rstrip('.')}") from None
        # No tokenizer makes more of ASCII text than a token a character, and one to begin each piece with.
        if not text.isascii() or len(text) + text.count(">") + 1 > most_tokens:
            unsure.append((row.place, text))
    for (place, _), tokens in zip(unsure, chat.count_tokens([text for _, text in unsure]), strict=True):
        if tokens > most_tokens:
            found.overlong += 1
            found.longest = max(found.longest, (tokens, place))
