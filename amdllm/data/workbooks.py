"""xlsx: the one sheet that holds a table."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import openpyxl

from amdllm.data.cells import as_typed
from amdllm.data.records import DataError, Note, Reading, Record
from amdllm.data.tables import MOST_TITLE_ROWS, Line, find_header, no_header, under_header
from amdllm.problems import first_line

MOST_SHARED_BYTES = 256 * 2**20  # Of the parts that openpyxl holds whole, chiefly the table of strings.
WORKBOOK = "xl/workbook.xml"


def read_workbook(path: Path, sheet: str | None, reading: Reading, note: Note) -> Iterator[Record]:
    with path.open("rb") as file:
        try:
            yield from _records(_open(file, path).worksheets, path, sheet, reading, note)
        except DataError:
            raise
        except Exception as cause:  # From zipfile, the XML parser and openpyxl's own validators.
            fault = f"is not a whole xlsx workbook: {first_line(cause).rstrip('.')}"
            raise DataError(str(path), fault, "save it again as xlsx or CSV") from None


def _open(file: IO[bytes], path: Path) -> openpyxl.Workbook:
    archive = zipfile.ZipFile(file)
    if WORKBOOK not in archive.namelist():
        raise DataError(str(path), "is a zip archive but no xlsx workbook", "unpack it, or save it as xlsx or CSV")
    if sum(part.file_size for part in archive.infolist() if "worksheets/" not in part.filename) > MOST_SHARED_BYTES:
        raise DataError(str(path), f"unpacks to more than {MOST_SHARED_BYTES >> 20} MiB", "save it as CSV")
    # Libraries cannot calculate. They store 0 or nothing as a formula's result, and set this flag.
    has_results = b'fullCalcOnLoad="1"' not in archive.read(WORKBOOK)
    with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it does not know.
        return openpyxl.load_workbook(file, read_only=True, data_only=has_results)


def _records(sheets: list[Any], path: Path, wanted: str | None, reading: Reading, note: Note) -> Iterator[Record]:
    chosen = [sheet for sheet in sheets if (sheet.title == wanted if wanted else sheet.sheet_state == "visible")]
    if not chosen:
        raise DataError(str(path), f"has no sheet '{wanted}'", f"use {path}:{sheets[0].title}")
    tables, tops = {}, []
    for sheet in chosen:
        lines = _lines(sheet, path)
        tops.append(top := list(islice(lines, MOST_TITLE_ROWS)))
        fit, index = find_header(top, reading)
        if fit:
            tables[sheet.title] = top[: index + 1], chain(top[index + 1 :], lines)
    if not tables:
        raise no_header(max(tops, key=len), reading, str(path))
    if len(tables) > 1:
        fix = f"name one, as in {path}:{next(iter(tables))}"
        raise DataError(str(path), f"has rows on several sheets: {', '.join(tables)}", fix)
    ((title, (top, lines)),) = tables.items()
    if len(chosen) > 1:
        note(f"sheet '{title}'")
    yield from under_header(top, lines, note, is_separated=False)


def _lines(sheet: Any, path: Path) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs store wrong ones, and openpyxl would stop there.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if any(cells := [as_typed(cell) for cell in row]):
            yield f"{path}, sheet '{sheet.title}', row {number}", cells
