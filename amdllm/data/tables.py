"""Rows under a header: what CSV and a spreadsheet have in common."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amdllm.data.columns import answer_names, no_column, prompt_names
from amdllm.data.records import MOST_CHARACTERS, DataError, Reading, Record, plain_name, too_large

Line = tuple[str, Sequence[Any]]  # Its place, and its cells.
MOST_TITLE_ROWS = 30


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(cells)


def header_fit(cells: Sequence[Any], reading: Reading) -> int:
    """0 for no header, 1 if it names a prompt, 2 if an answer too. A title may happen to be the word 'Problem'."""
    names = {plain_name(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    if names.isdisjoint(map(plain_name, prompt_names(reading))):
        return 0
    return 1 if names.isdisjoint(map(plain_name, [*answer_names(reading), "reward_model"])) else 2


def find_header(first_lines: Sequence[Line], reading: Reading) -> tuple[int, int]:
    """The best fit, and the index of the first line that has it."""
    fits = [header_fit(cells, reading) for _, cells in first_lines]
    return (max(fits), fits.index(max(fits))) if fits else (0, 0)


def no_header(first_lines: Sequence[Line], reading: Reading, source: str) -> DataError:
    if not first_lines:
        return DataError(source, "has no rows")
    place, cells = max(first_lines[:5], key=lambda line: sum(map(bool, line[1])))
    return no_column("prompt", [str(cell) for cell in cells if cell], reading.prompt_column, place)


def under_header(header: Line, lines: Iterable[Line], is_separated: bool) -> Iterator[Record]:
    """In separated text, a value with no column is the sign of an unquoted separator, as in 1,000."""
    header_place, header_cells = header
    names = [cell if isinstance(cell, str) else "" for cell in header_cells]
    named = [(index, name) for index, name in enumerate(names) if name]
    if len({name for _, name in named}) < len(named):
        twice = next(name for _, name in named if names.count(name) > 1)
        raise DataError(header_place, f"has two columns named '{twice}'", "rename one of them")
    width = named[-1][0] + 1
    for place, cells in lines:
        if cells == header_cells:  # Files that were joined keep their headers.
            continue
        if is_separated and any(cells[width:]):
            fix = "put quotes around each value that holds the separator, or give the further column a name"
            raise DataError(place, f"has more values than the header's {width} columns", fix)
        fields = {name: cells[index] if index < len(cells) else "" for index, name in named}
        if (size := sum(len(cell) for cell in cells if isinstance(cell, str))) > MOST_CHARACTERS:
            raise too_large(place)
        yield Record(place, fields, size)
