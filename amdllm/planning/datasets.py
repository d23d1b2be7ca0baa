"""What `data.train_files` and `data.val_files` name, and which of it must be converted for verl."""

import glob
import math
from pathlib import Path

from amdllm.data import gsm8k, tiny
from amdllm.data.reader import SUFFIXES, DataError, read_records
from amdllm.data.rows import Row
from amdllm.planning.draft import Draft
from amdllm.problems import Problem, error, first_line, warning

TRAIN, VALIDATION = "data.train_files", "data.val_files"
BUILTIN = {f"builtin:{name}-{split}": (name, split) for name in ("gsm8k", "tiny") for split in ("train", "test")}


class _Unreachable(Exception):
    pass


def plan_datasets(draft: Draft, inputs: Path, must_reach: bool, on_cluster: bool) -> dict[Path, list[Row]]:
    """The files to write before training, with their rows."""
    if draft["data.custom_cls.path"]:
        return {}
    staged = _plan_key(draft, TRAIN, inputs / "train", must_reach, on_cluster)
    validates = draft["trainer.val_before_train"] or draft["trainer.test_freq"] > 0
    if not validates and (draft[VALIDATION] in ("builtin:gsm8k-test", None) or not draft.is_given(VALIDATION)):
        draft.replace(VALIDATION, f"${{{TRAIN}}}", "verl opens a validation set even when it never validates.")
        return staged
    return staged | _plan_key(draft, VALIDATION, inputs / "validation", must_reach, on_cluster)


def _plan_key(draft: Draft, key: str, stem: Path, must_reach: bool, on_cluster: bool) -> dict[Path, list[Row]]:
    given = draft[key]
    sources = [given] if isinstance(given, str) else [str(source) for source in given or []]
    if not sources:
        draft.problems.append(error("No data is named.", key, fix=f"{key}=FILE"))
    files, staged = [], {}
    for index, source in enumerate(sources):
        try:
            rows = _converted(source, draft["data.prompt_key"])
        except DataError as cause:
            rows = None
            fix = "give Parquet or JSON Lines with verl's columns, or with GSM8K's question and answer"
            draft.problems.append(error(str(cause), key, fix=fix))
        except _Unreachable as cause:
            rows = None
            only_here = on_cluster and source not in BUILTIN  # The nodes may have a file that this machine lacks.
            draft.problems.append(_unreachable(str(cause), key, is_error=must_reach and not only_here))
        if rows:
            source = f"{stem}-{index}.parquet"
            staged[Path(source)] = rows
        files.append(source)
    if staged:
        draft.replace(key, files, f"The rows of {', '.join(sources)}, as verl reads them.")
    if key == TRAIN and len(staged) == len(files) > 0:
        _check_length(draft, sum(map(len, staged.values())))
    return staged


def _converted(source: str, prompt_key: str) -> list[Row] | None:
    """None for what verl reads as it is."""
    if source.startswith("builtin:"):
        return _builtin(source)
    path = Path(source)
    if "://" in source or (glob.has_magic(source) and not path.exists()):
        return None
    if not path.exists():
        raise _Unreachable(f"{path} does not exist.")
    if path.suffix == ".json":
        return None
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(str(path), f"is not a {' or '.join(SUFFIXES)} file")
    first = next(read_records(path), None)
    if first is None:
        raise DataError(str(path), "has no rows")
    if isinstance(first.fields.get(prompt_key), list):
        return None
    if prompt_key != "prompt":
        raise DataError(f"{first.place}, field '{prompt_key}'", "is not a list of messages")
    return gsm8k.convert(read_records(path))


def _builtin(source: str) -> list[Row]:
    if source not in BUILTIN:
        raise DataError(source, f"is none of {', '.join(BUILTIN)}")
    name, split = BUILTIN[source]
    if name == "tiny":
        return tiny.rows(split)
    try:
        path = gsm8k.fetch(split)
    except Exception as cause:  # The hub's client raises errors of three libraries.
        raise _Unreachable(f"GSM8K's {split} split cannot be fetched from the hub: {first_line(cause)}") from None
    return gsm8k.convert(read_records(path))


def _unreachable(message: str, key: str, is_error: bool) -> Problem:
    fix = f"{key}=FILE, with a file in verl's schema or GSM8K's raw JSON Lines"
    return error(message, key, fix=fix) if is_error else warning(f"The data was not checked. {message}", key, fix=fix)


def _check_length(draft: Draft, rows: int) -> None:
    if rows < (batch := draft["data.train_batch_size"]):
        message = f"The {rows} training rows do not fill one batch of {batch}."
        draft.problems.append(error(message, TRAIN, "data.train_batch_size", fix=f"data.train_batch_size={rows}"))
        return
    steps, epochs, per_epoch = draft["trainer.total_training_steps"], draft["trainer.total_epochs"], rows // batch
    if steps and steps > epochs * per_epoch:
        message = f"Training ends with epoch {epochs}, at step {epochs * per_epoch} of the {steps} asked for."
        fix = f"trainer.total_epochs={math.ceil(steps / per_epoch)}"
        draft.problems.append(error(message, "trainer.total_training_steps", "trainer.total_epochs", fix=fix))
