"""CSV and TSV, with the separator under which a header appears."""

import csv
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from amdllm.data.records import MOST_CHARACTERS, DataError, Reading, Record, too_large
from amdllm.data.tables import MOST_TITLE_ROWS, Line, find_header, is_blank, no_header, under_header
from amdllm.data.text import lines_of, open_text

SEPARATORS = ",;\t|"
PADDING = " \t\n\xa0\x1a"


def read_separated(path: Path, encoding: str, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    with open_text(path, encoding) as file:
        top = list(islice(filter(lambda line: line[1].strip(), enumerate(lines_of(file, path), 1)), MOST_TITLE_ROWS))
    # Each line is split alone, so that a stray quote in a title hides nothing below it.
    attempts = {
        separator: [(f"{path}, line {number}", _split(text, separator)) for number, text in top]
        for separator in ("\t,;|" if ".tsv" in path.name.lower() else SEPARATORS)
    }

    def merit(separator: str) -> tuple[int, int]:
        fit, index = find_header(attempts[separator], reading)
        return fit, len(attempts[separator][index][1]) if top else 0

    separator = max(attempts, key=merit)
    fit, index = find_header(attempts[separator], reading)
    if not fit:
        raise no_header(attempts[separator], reading, str(path))
    with closing(_lines(path, encoding, separator, skip=top[index][0])) as lines:
        yield from under_header(attempts[separator][index], lines, is_separated=True)


def _split(text: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip(PADDING) for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    return []


def _lines(path: Path, encoding: str, separator: str, skip: int) -> Generator[Line, None, None]:
    with open_text(path, encoding) as file:
        text = islice(lines_of(file, path), skip, None)
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        place = f"{path}, line {skip + 1}"
        try:
            for row in reader:
                if not is_blank(cells := [_as_typed(cell.strip(PADDING)) for cell in row]):
                    yield place, cells
                place = f"{path}, line {skip + reader.line_num + 1}"
        except csv.Error as cause:
            if "field limit" in str(cause):
                raise too_large(place) from None
            fix = "put quotes around the whole value, and double each quote inside it"
            raise DataError(place, "has a quote that is not closed, or text after a closing quote", fix) from None


def _as_typed(cell: str) -> str:
    """Exports write ="007" to keep a spreadsheet from dropping the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2 else cell
