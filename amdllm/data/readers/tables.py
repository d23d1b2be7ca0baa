"""Find the header of a table and turn the lines below it into records. CSV files and workbooks share this."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amdllm.data.columns import CHOSEN, asked_prompt, header_names, no_column
from amdllm.data.records import DataError, Note, Reading, Record, plain_name

Line = tuple[str, Sequence[Any]]  # Where it is in the file, and its cells.
MAX_TITLE_ROWS = 30
_TOTAL_ROW = re.compile(r"(grand |sub)?totals?:?( [-+$€£%\d.,]+)+", re.IGNORECASE)


def header_fit(cells: Sequence[Any], reading: Reading) -> int:
    """Score a line as the header.

    0: no prompt column. 1: only a prompt column, which may be a title. 2: other columns too. 3: a ground-truth column.
    """
    names, (needed, usual) = set(_plain_names(cells)), header_names(reading)
    if names.isdisjoint(map(plain_name, needed)):
        return 0
    if names.isdisjoint(map(plain_name, usual)):
        return min(len(names), 2)
    return 3


def find_header(first_lines: Sequence[Line], reading: Reading) -> tuple[int, int]:
    """The best `header_fit` of these lines, and the index of the first line that has it."""
    fits = [header_fit(cells, reading) for _, cells in first_lines]
    return (max(fits), fits.index(max(fits))) if fits else (0, 0)


def no_header(first_lines: Sequence[Line], reading: Reading, source: str) -> DataError:
    if not first_lines:
        return DataError(source, "has no rows", "name a file with rows")
    place, cells = max(first_lines[:5], key=lambda line: sum(map(bool, line[1])))
    roles = {"preferences": (CHOSEN, reading.chosen_column), "responses": ("saved response", reading.response_column)}
    role, asked = roles.get(reading.shape, ("prompt", asked_prompt(reading)))
    return no_column(role, [str(cell) for cell in cells if cell], asked, place)


def under_header(top: Sequence[Line], lines: Iterable[Line], note: Note, is_separated: bool) -> Iterator[Record]:
    """Yield a record for each line. `top` holds any title rows, and ends with the header.

    In delimited text a value beyond the last column is refused, since it is the sign of an unquoted 1,000.
    """
    *titles, (header_place, header) = top
    if titles:
        note(f"the header is {header_place.rpartition(', ')[2]}, and what is above it is left out")
    named = [(index, name) for index, name in enumerate(header) if name and isinstance(name, str)]
    if twice := next((name for _, name in named if header.count(name) > 1), None):
        raise DataError(header_place, f"has two columns named '{twice}'", "rename one of them")
    width, names = named[-1][0] + 1, _plain_names(header)
    header_size = sum(len(name) for _, name in named)
    place, cells = top[-1]
    for place, cells in lines:
        if is_separated and any(cells[width:]):
            fix = "put quotes around each value that holds the separator, or give the further column a name"
            raise DataError(place, f"has more values than the header's {width} columns", fix)
        size = sum(map(len, map(str, cells)))
        if size <= 2 * header_size and _is_header_again(place, cells, names):
            continue
        fields = {name: cells[index] if index < len(cells) else "" for index, name in named}
        yield Record(place, fields, size)
    _refuse_totals(place, cells)


def _refuse_totals(place: str, cells: Sequence[Any]) -> None:
    """Refuse a spreadsheet's closing row of totals, which would otherwise be trained on."""
    text = " ".join(str(cell) for cell in cells if cell)
    if _TOTAL_ROW.fullmatch(text):
        raise DataError(place, f"looks like a row of totals: {text:.40}", "remove it, or move it up if it is data")


def _is_header_again(place: str, cells: Sequence[Any], names: list[str]) -> bool:
    """Whether the line repeats the header, as happens in concatenated files."""
    again = _plain_names(cells)
    if again != names and sorted(again) == sorted(names):
        raise DataError(place, "is a second header, with the columns in another order", "keep the two tables apart")
    return again == names


def _plain_names(cells: Sequence[Any]) -> list[str]:
    return [plain_name(cell) for cell in cells if cell and isinstance(cell, str)]
