"""Plan `data.train_files` and `data.val_files`: check their rows, and decide what must be converted for verl."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from amdllm.core.cache import cached_on_disk, stamp
from amdllm.core.planning.draft import ROLLOUT, Draft
from amdllm.core.planning.paths import FUNCTION_TOOLS, TOOL_CLASSES
from amdllm.core.planning.resources import Reach
from amdllm.core.problems import counted, error, warning
from amdllm.data.readers import hub
from amdllm.data.records import PROBLEM_OPTIONS, DataError, MissingFileError, Reading, UnreachableError
from amdllm.data.sources import BUILTIN, RowSource
from amdllm.data.survey import PromptSettings, Survey, survey
from amdllm.models.chat import Chat
from amdllm.models.plan import CONTEXT, context_limit, length_key, read_image_grid
from amdllm.models.size import ModelSize
from amdllm.models.tokenizer import BrokenTokenizerError

TRAIN, VALIDATION = "data.train_files", "data.val_files"
FILTER, FILTER_LENGTH = "data.filter_overlong_prompts", "data.max_prompt_length"
SPLITS = {TRAIN: ("train",), VALIDATION: ("validation", "test", "val", "dev")}
AGENT = f"{ROLLOUT}.agent.default_agent_loop"


@dataclass
class DatasetPlan:
    """The surveyed sources of one of the two keys."""

    key: str
    reading: Reading
    surveys: dict[str, Survey] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # The surveyed sources, as often as they were given.
    is_known: bool = True  # Every source was surveyed.
    dropped: int = 0
    target: Path | None = None  # Where the surveyed sources are written as one file, unless verl can read them.

    @property
    def rows(self) -> int:
        return sum(self.surveys[name].rows for name in self.names) - self.dropped

    @property
    def has_media(self) -> bool:
        return any(found.media for found in self.surveys.values())

    @property
    def digest(self) -> str:
        """A hash of the surveyed rows."""
        return hashlib.sha256("".join(self.surveys[name].digest for name in self.names).encode()).hexdigest()[:16]

    def as_json(self) -> dict[str, Any]:
        notes = {name: found.notes for name, found in self.surveys.items()}
        return {"rows": self.rows if self.is_known else None, "left_out": self.dropped, "sources": notes}

    def sources(self) -> list[RowSource]:
        return [RowSource(name, self.reading) for name in self.names]


def agents_of(draft: Draft, datasets: Sequence[DatasetPlan]) -> set[str]:
    """The default agent, and those that rows name in `agent_name`."""
    surveys = (found for dataset in datasets for found in dataset.surveys.values())
    return {str(draft[AGENT]), *(name for found in surveys for name in found.agents if name)}


def plan_datasets(
    draft: Draft, chat: Chat | None, tools: list[Any], size: ModelSize | None, needs: Mapping[str, Any], reach: Reach
) -> list[DatasetPlan]:
    """`needs` are the fields of `Reading` that say what the scorer needs in a row."""
    if draft["data.custom_cls.path"]:
        return []
    keys = {TRAIN: "train", VALIDATION: "validation"}
    validates = draft["trainer.val_before_train"] or draft["trainer.test_freq"] > 0
    if not validates and (draft[VALIDATION] in ("builtin:gsm8k-test", None) or not draft.is_given(VALIDATION)):
        draft.replace(VALIDATION, f"${{{TRAIN}}}", "verl opens a validation set even when it never validates.")
        del keys[VALIDATION]
    datasets, image_grid = [], read_image_grid(draft) if size and size.tower else None
    for key, split in keys.items():
        max_tokens = draft[_limit_key(draft)]  # Read for each key, since a suggested override may have raised it.
        prompting = PromptSettings(chat, max_tokens, str(draft[AGENT]), tools, image_grid)
        reading = replace(reading_of(draft, key, PROBLEM_OPTIONS, chat), **needs)
        dataset = _survey_sources(draft, DatasetPlan(key, reading), prompting, reach)
        _check_overlong(draft, dataset, size.positions if size else None)
        _check_media(draft, dataset, size)
        _stage(draft, dataset, Path(draft["run.dir"], "inputs", f"{split}-{dataset.digest}.parquet"))
        datasets.append(dataset)
    if not draft["trainer.val_only"]:
        _check_repeats(draft, datasets)
    return datasets


def reading_of(draft: Draft, key: str, options: Sequence[str], chat: Chat | None) -> Reading:
    given: Any = OmegaConf.to_container(draft["prepare"], resolve=True)
    return Reading(
        **{name: given[name] for name in options},
        prompt_key=draft["data.prompt_key"] or Reading.prompt_key,
        image_key=draft["data.image_key"] or Reading.image_key,
        splits=SPLITS[key],
        arguments_as_text=bool(chat and chat.takes_arguments_as_text),
    )


def training_rows(draft: Draft, datasets: list[DatasetPlan]) -> int | None:
    rows = datasets[0].rows if datasets and datasets[0].is_known else None
    limit = draft["data.train_max_samples"]
    return min(limit, rows or limit) if limit > 0 else rows


def named_sources(draft: Draft, key: str) -> list[str]:
    given = draft[key]
    return [str(given)] if isinstance(given, str | int | float) else [str(name) for name in given or []]


def _survey_sources(draft: Draft, dataset: DatasetPlan, prompting: PromptSettings, reach: Reach) -> DatasetPlan:
    key, names = dataset.key, named_sources(draft, dataset.key)
    if not names or not (draft.is_given(key) or Path(names[0]).exists()):
        other = "trainer.val_before_train=false trainer.test_freq=-1 trains without; or " if key == VALIDATION else ""
        report = error if reach.must or not names else warning
        draft.problems.append(report("No data is named.", key, fix=f"{other}{key}=FILE"))
        names = []
    for name in names:
        try:
            if "://" in name and not name.startswith(hub.PREFIX):
                message = f"{name} was not checked. verl reads it as it is."
                draft.problems.append(warning(message, key, fix=f"{key}=FILE"))
                continue
            dataset.surveys[name] = _surveyed(RowSource(name, dataset.reading), prompting)
            dataset.names.append(name)
        except UnreachableError as cause:
            may_be_on_nodes = reach.on_cluster and name.endswith(".parquet")
            if (reach.must and not may_be_on_nodes) or (reach.has_every_file and isinstance(cause, MissingFileError)):
                draft.problems.append(error(str(cause), key, fix=f"{key}=FILE"))
            else:
                draft.problems.append(warning(f"The data was not checked. {cause}", key, fix=f"{key}=FILE"))
        except DataError as cause:
            draft.problems.append(cause.for_key(key))
        except BrokenTokenizerError as cause:
            draft.problems.append(error(str(cause), "model", fix="copy or download the model again"))
    dataset.is_known = bool(names) and dataset.names == names
    return dataset


def _surveyed(source: RowSource, prompting: PromptSettings) -> Survey:
    version = [stamp(path) for path in source.files] or date.today()  # The hub is looked at once a day.
    subject = source.name, source.reading, version, prompting, prompting.chat and stamp(prompting.chat.tokenizer.file)
    return cached_on_disk(subject, partial(survey, source, prompting))


def _limit_key(draft: Draft) -> str:
    """The key that limits a prompt: the data's length if the filter applies first, and otherwise the rollout's."""
    key = length_key(draft, "prompt")
    return FILTER_LENGTH if draft[FILTER] and draft[FILTER_LENGTH] <= draft[key] else key


def _check_overlong(draft: Draft, dataset: DatasetPlan, positions: int | None) -> None:
    surveys = [dataset.surveys[name] for name in dataset.names]
    if not (count := sum(found.overlong for found in surveys)):
        return
    key, (longest, place) = _limit_key(draft), max(found.longest for found in surveys)
    tools = " and the tools' schemas" if draft[FUNCTION_TOOLS] or draft[TOOL_CLASSES] else ""
    message = (
        f"{count:,} of the {dataset.rows:,} prompts of {dataset.key} have more than {draft[key]:,} tokens, with the "
        f"chat template{tools}. The longest has {longest:,} ({place})."
    )
    to_fit = _overrides_to_fit(draft, longest, positions, may_shorten_responses=count == dataset.rows)
    filtering = {FILTER: True} if key == FILTER_LENGTH else {FILTER: True, FILTER_LENGTH: draft[key]}
    overrides, is_filtered = to_fit or filtering, draft[FILTER] and key == FILTER_LENGTH
    if count == dataset.rows and not to_fit:
        draft.problems.append(error(message, dataset.key, key, fix="use a model with a longer context"))
        dataset.is_known = False
    elif is_filtered and count < dataset.rows:
        dataset.dropped = count
        message = f"{message} They are left out, and {dataset.rows:,} remain."
        if to_fit:
            draft.advise(message, key, suggest=to_fit)
        else:
            draft.problems.append(warning(message, key, fix="none, or a model with a longer context"))
    elif draft["data.truncation"] == "left" and not draft[FILTER]:
        draft.advise(f"{message} They are truncated from the left.", "data.truncation", suggest=overrides)
    else:
        dataset.dropped = 0 if to_fit else count
        outcome = "None would remain." if is_filtered else "verl would truncate them from the left."
        draft.reject(f"{message} {outcome}", key, FILTER, suggest=overrides)


def _overrides_to_fit(draft: Draft, longest: int, positions: int | None, may_shorten_responses: bool) -> dict[str, int]:
    """The overrides that keep the longest prompt whole. There are none if the model's context is too short."""
    response = length_key(draft, "response")
    needed, to_fit = longest + draft[response], {}
    if positions and needed > positions:
        if not may_shorten_responses or longest >= positions:
            return {}
        needed, to_fit = positions, {response: positions - longest}
    limits = [length_key(draft, "prompt"), *([FILTER_LENGTH] if draft[FILTER] else [])]
    to_fit |= {key: longest for key in limits if draft[key] < longest}
    return to_fit | ({CONTEXT: needed} if needed > (context_limit(draft, positions) or needed) else {})


def _stage(draft: Draft, dataset: DatasetPlan, target: Path) -> None:
    """Point the key at one converted file, unless verl can read its files as they are and their columns agree."""
    surveys = list(dataset.surveys.values())
    if all(found.is_verls for found in surveys) and len({found.stored_columns for found in surveys}) <= 1:
        return
    dataset.target = target
    unread = [name for name in named_sources(draft, dataset.key) if name not in dataset.surveys]
    draft.replace(dataset.key, [str(target), *unread], f"The rows of {', '.join(dataset.names)}, as verl reads them.")


def _check_media(draft: Draft, dataset: DatasetPlan, size: ModelSize | None) -> None:
    media = {column: place for found in dataset.surveys.values() for column, place in found.media.items()}
    if size and not size.tower and (place := media.get(column := dataset.reading.image_key)):
        message = f"{place} has images, and the model reads only text."
        fix = f"use a vision-language model, or remove the column, as prepare.ignore_columns=[{column},image] does"
        draft.problems.append(error(message, dataset.key, "model", fix=fix))


def _check_repeats(draft: Draft, datasets: list[DatasetPlan]) -> None:
    """Warn of repeated prompts and of validation prompts that are trained on. Built-in sources repeat by design."""
    hashes = {
        dataset.key: [
            prompt for name in dataset.names if name not in BUILTIN for prompt in dataset.surveys[name].prompts
        ]
        for dataset in datasets
    }
    trained, validated = set(hashes[TRAIN]), hashes.get(VALIDATION, [])
    if trained and len(trained) <= len(hashes[TRAIN]) / 2:
        message = f"The {len(hashes[TRAIN]):,} training rows hold only {counted(len(trained), 'different prompt')}."
        fix = "none if that is meant; otherwise remove the repeats, or name another prepare.prompt_column"
        draft.problems.append(warning(message, TRAIN, fix=fix))
    if seen := sum(prompt in trained for prompt in validated):
        message = f"{seen:,} of the {len(validated):,} validation rows have a prompt that is trained on."
        draft.problems.append(
            warning(message, VALIDATION, fix="remove them from one of the two, or the score measures memorisation")
        )
