"""The reader for a file, chosen by its first bytes and then by its name."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from amdllm.data.json_files import read_json
from amdllm.data.records import DataError, Note, Reading, Record
from amdllm.data.separated import read_separated
from amdllm.data.text import find_encoding, open_text
from amdllm.problems import reading_fault

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".parquet", ".xlsx", ".csv", ".tsv", *JSON_SUFFIXES)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def unreadable(name: str, cause: Exception) -> DataError:
    return DataError(name, f"cannot be read: {reading_fault(cause).rstrip('.')}", "check the file and its permissions")


def read_file(path: Path, sheet: str | None, reading: Reading, note: Note) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PK\x03\x04" or (suffix_of(path) == ".xlsx" and start[:2] == b"PK"):
            from amdllm.data.workbooks import read_workbook

            yield from read_workbook(path, sheet, reading, note)
        elif sheet is not None:
            raise DataError(str(path), f"is no workbook, so it has no sheet '{sheet}'", f"write {path}")
        elif start == b"PAR1" or suffix_of(path) == ".parquet":
            from amdllm.data.parquet import read_parquet

            yield from read_parquet(path)
        elif start == b"\xd0\xcf\x11\xe0":
            raise DataError(str(path), "is an old .xls workbook, or has a password", "save it as plain xlsx or CSV")
        else:
            yield from _read_text(path, reading, note)
    except (OSError, EOFError, zlib.error) as cause:
        raise unreadable(str(path), cause) from None


def _read_text(path: Path, reading: Reading, note: Note) -> Iterator[Record]:
    encoding = find_encoding(path, reading.encoding, note)
    try:
        with open_text(path, encoding) as file:
            first = file.read(1024).lstrip("\ufeff \t\n")[:1]
        suffix = suffix_of(path)
        is_json = suffix in JSON_SUFFIXES or (suffix not in SUFFIXES and first in ("{", "["))
        yield from read_json(path, encoding, reading) if is_json else read_separated(path, encoding, reading, note)
    except UnicodeError:
        raise DataError(str(path), f"is not {encoding} throughout", "NAME", option="encoding") from None
    except LookupError:
        raise DataError(f"'{encoding}'", "is not an encoding", "NAME", option="encoding") from None
