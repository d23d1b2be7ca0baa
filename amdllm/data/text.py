"""From the bytes of a file, gzipped or not, to its text."""

import gzip
import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from amdllm.data.records import MOST_CHARACTERS, DataError, too_large

Note = Callable[[str], None]
SAMPLE_BYTES = 2**16


def open_bytes(path: Path) -> IO[bytes] | Any:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line end becomes a newline, in a quoted cell too."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MOST_CHARACTERS + 1), ""), start=1):
        if len(line) > MOST_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        if "\0" in line:
            raise DataError(f"{path}, line {number}", "is not text", "save the file as CSV, JSON, Parquet or xlsx")
        yield line.lstrip("\ufeff")  # Files that were joined keep their byte-order marks.


def find_encoding(path: Path, note: Note) -> str:
    """UTF-8, UTF-16 or UTF-32 by the first bytes. Failing UTF-8, Windows-1252 if the text reads as such."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    if not encoding.startswith("utf-8"):
        return encoding
    first_bad_line, sample, has_utf8 = None, b"", encoding == "utf-8-sig"
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MOST_CHARACTERS), ""), start=1):
            if line.isascii():
                continue
            try:
                line.encode()
                has_utf8 = True
            except UnicodeEncodeError:
                first_bad_line = first_bad_line or number
                sample += line.encode(errors="surrogateescape")
                if len(sample) > SAMPLE_BYTES:
                    break
    if first_bad_line is None:
        return encoding
    place = f"{path}, line {first_bad_line}"
    if has_utf8:
        raise DataError(place, "is not UTF-8, though other lines are", "type that line again, or save all as UTF-8")

    from charset_normalizer import from_bytes

    if not from_bytes(sample, cp_isolation=["cp1252"], preemptive_behaviour=False):
        raise DataError(place, "is not UTF-8, and does not read as Windows-1252", "NAME", option="encoding")
    note("not UTF-8, so read as Windows-1252")
    return "cp1252"
