"""Datasets on the Hugging Face hub: OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."""

import re
from collections.abc import Iterator, Sequence

from amdllm.data.records import DataError, Record, UnreachableError
from amdllm.data.text import Note
from amdllm.problems import first_line

PREFIX = "hf://datasets/"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")


def is_hub_name(source: str) -> bool:
    return bool(_NAME.fullmatch(source.removeprefix(PREFIX)))


def read_hub(source: str, splits: Sequence[str], note: Note) -> Iterator[Record]:
    name, *choices = source.removeprefix(PREFIX).split(":")
    config, wanted = (choices[0] if len(choices) == 2 else None), choices[-1:] or splits
    try:
        import datasets

        datasets.disable_progress_bars()
        found = datasets.load_dataset(name, config)
    except ImportError:
        raise DataError(source, "is no file, and hub datasets need a package", "pip install datasets") from None
    except ValueError as cause:
        detail = " ".join(str(cause).splitlines()[:2]).rstrip(".")
        raise DataError(source, f"cannot be loaded: {detail}", f"write {name}:CONFIG:SPLIT") from None
    except Exception as cause:  # The hub's client raises errors of three libraries.
        fault = f"is no file, and cannot be fetched from the hub: {first_line(cause).rstrip('.')}"
        raise UnreachableError(source, fault, "name a file, or a dataset in reach") from None
    split = next((split for split in wanted if split in found), None)
    if split is None:
        raise DataError(source, f"has no split '{wanted[0]}', only {', '.join(found)}", f"write {name}:SPLIT")
    note(f"split '{split}'")
    number = 0
    for batch in found[split].with_format("arrow").iter(batch_size=256):
        for fields in batch.to_pylist():
            number += 1
            yield Record(f"{source}, row {number}", fields, batch.nbytes // len(batch))
