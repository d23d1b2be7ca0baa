"""Records from JSON Lines and Parquet, each knowing where it stands."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amdllm.problems import first_line, reading_fault

SUFFIXES = (".jsonl", ".parquet")


class DataError(ValueError):
    def __init__(self, place: str, fault: str) -> None:
        super().__init__(f"{place} {fault}.")


@dataclass(frozen=True)
class Record:
    place: str
    fields: dict[str, Any]

    def text(self, name: str) -> str:
        """A field that must hold text. Letter case and spaces around its name do not matter."""
        value = next((value for key, value in self.fields.items() if key.strip().lower() == name), None)
        if not isinstance(value, str) or not value.strip():
            fault = "is missing or empty" if value is None or isinstance(value, str) else "is not text"
            raise DataError(f"{self.place}, field '{name}'", fault)
        return value


def read_records(path: Path) -> Iterator[Record]:
    try:
        yield from _parquet(path) if path.suffix.lower() == ".parquet" else _json_lines(path)
    except OSError as cause:
        raise DataError(str(path), f"cannot be read: {reading_fault(cause)}") from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
            yield from (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    except pyarrow.ArrowInvalid as cause:
        raise DataError(str(path), f"is not whole Parquet: {first_line(cause).rstrip('.')}") from None


def _json_lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if line := line.strip().lstrip("\ufeff"):
                place = f"{path}, line {number}"
                yield Record(place, _parse(line, place))


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        line.encode()
        fields = json.loads(line)
    except UnicodeEncodeError:
        raise DataError(place, "is not UTF-8") from None
    except json.JSONDecodeError as cause:
        raise DataError(place, f"is not JSON: {cause.msg} at column {cause.colno}") from None
    if not isinstance(fields, dict):
        raise DataError(place, "is not a JSON object")
    return fields
