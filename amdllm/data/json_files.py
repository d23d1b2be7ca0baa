"""JSON Lines, a JSON array, or objects one after another, read without holding the file."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from amdllm.data.json_tables import unwrapped
from amdllm.data.records import MOST_CHARACTERS, DataError, Reading, Record, too_deep, too_large
from amdllm.data.text import open_text

CHUNK_CHARACTERS = 2**20
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TypedFloat(float):
    """Remembers that 1.50 was not written 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_json(path: Path, encoding: str, reading: Reading) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        objects = _objects(_Scanner(file, path))
        first = list(islice(objects, 2))
        yield from unwrapped(first[0], reading) if len(first) == 1 else chain(first, objects)


def _objects(scanner: "_Scanner") -> Iterator[Record]:
    in_array = False
    while character := scanner.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.advance(scanner.at + 1)
        elif character == "{":
            yield scanner.take_object()
        else:
            raise DataError(scanner.place, "is not a JSON object", 'write each row as {"question": ..., "answer": ...}')
    if in_array:
        raise DataError(scanner.place, "ends inside the array", "the file was cut short: copy or save it again")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key occurs twice")
    return fields


class _Scanner:
    decoder = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats)

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.name = file, str(path)
        self.text, self.at, self.line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self.name}, line {self.line}"

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The first character of the next value, or none at the end."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self.advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take_object(self) -> Record:
        fields, end = self._decode()
        record = Record(self.place, fields, end - self.at)
        if record.size > MOST_CHARACTERS:
            raise too_large(self.place)
        if _ESCAPED_SURROGATE.search(self.text, self.at, end):
            try:
                json.dumps(fields, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise DataError(self.place, "holds half of a \\u escape pair, which is no character") from None
        self.advance(end)
        return record

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as cause:
                may_go_on = cause.msg.startswith("Unterminated") or len(self.text) - cause.pos < 16
                if may_go_on and len(self.text) - self.at > MOST_CHARACTERS:
                    raise too_large(self.place) from None
                if not (may_go_on and self._read_more()):
                    later = self.text.count("\n", self.at, cause.pos)
                    where = f" on line {self.line + later}" if later else ""
                    raise DataError(self.place, f"is not JSON: {cause.msg.removesuffix(' at')}{where}") from None
            except RecursionError:
                raise too_deep(self.place) from None
            except ValueError as cause:
                raise DataError(self.place, f"is not usable JSON: {str(cause).partition(':')[0]}") from None

    def _read_more(self) -> bool:
        more = self.file.read(max(CHUNK_CHARACTERS, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
