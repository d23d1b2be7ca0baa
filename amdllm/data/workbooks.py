"""xlsx, with each number as its format shows it was typed."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from amdllm.data.records import DataError, Reading, Record, Unreadable
from amdllm.data.tables import MOST_TITLE_ROWS, Line, find_header, is_blank, no_header, under_header
from amdllm.problems import first_line

MOST_SHARED_BYTES = 256 * 2**20  # Of the parts that openpyxl holds whole, chiefly the table of strings.
AS_TEXT = "format the column as Text, and type the value again"
_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[_*\\].')
_CURRENCY = re.compile(r"[$€£¥]")


def read_workbook(path: Path, sheet: str | None, reading: Reading) -> Iterator[Record]:
    with path.open("rb") as file:
        try:
            parts = zipfile.ZipFile(file).infolist()
            if sum(part.file_size for part in parts if "worksheets/" not in part.filename) > MOST_SHARED_BYTES:
                raise DataError(str(path), f"unpacks to more than {MOST_SHARED_BYTES >> 20} MiB", "save it as CSV")
            with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it does not know.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield from _records(book.worksheets, path, sheet, reading)
        except DataError:
            raise
        except Exception as cause:  # From zipfile, the XML parser and openpyxl's own validators.
            fault = f"is not a whole xlsx workbook: {first_line(cause).rstrip('.')}"
            raise DataError(str(path), fault, "save it again as xlsx or CSV") from None


def _records(sheets: list[Any], path: Path, wanted: str | None, reading: Reading) -> Iterator[Record]:
    chosen = [sheet for sheet in sheets if (sheet.title == wanted if wanted else sheet.sheet_state == "visible")]
    if not chosen:
        raise DataError(str(path), f"has no sheet '{wanted}'", f"use {path}:{sheets[0].title}")
    tables, tops = {}, []
    for sheet in chosen:
        lines = _lines(sheet, path)
        tops.append(top := list(islice(lines, MOST_TITLE_ROWS)))
        fit, index = find_header(top, reading)
        if fit:
            tables[sheet.title] = top[index], chain(top[index + 1 :], lines)
    if not tables:
        raise no_header(max(tops, key=len), reading, str(path))
    if len(tables) > 1:
        fix = f"name one, as in {path}:{next(iter(tables))}"
        raise DataError(str(path), f"has rows on several sheets: {', '.join(tables)}", fix)
    ((header, lines),) = tables.values()
    yield from under_header(header, lines, is_separated=False)


def _lines(sheet: Any, path: Path) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs store wrong ones, and openpyxl would stop there.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if not is_blank(cells := [_as_typed(cell) for cell in row]):
            yield f"{path}, sheet '{sheet.title}', row {number}", cells


def _as_typed(cell: Any) -> str | Unreadable:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}", "mend the formula")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _date(value, cell.number_format)
    return _number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), cell.number_format)


def _date(value: Any, form: str) -> str | Unreadable:
    if isinstance(value, datetime.date) and form.lower().replace("\\", "") == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    return Unreadable(f"is stored as the date or time {value}, as happens to 1/2 and 3:4", AS_TEXT, str(value))


def _number(value: Decimal, form: str) -> str:
    """A format adds zeros, commas or a sign. It never rounds here, since that would lose what was typed."""
    first = form.partition(";")[0]
    digits = _LITERALS.sub("", first)
    if "?/" in digits:
        return _fraction(value)
    if not re.search(r"[0#]", digits) or "E" in digits.upper():
        return f"{value:f}"
    whole, _, decimals = digits.partition(".")
    shown = (value * 100).normalize() if "%" in digits else value
    places = max(decimals.count("0"), len(f"{shown:f}".partition(".")[2]))
    width = whole.count("0") + (places + 1 if places else 0)
    text = f"{abs(shown):0{width}{',' if ',' in whole else ''}.{places}f}"
    currency = _CURRENCY.search(re.sub(r"\[\$", "[", first))
    return f"{'-' * (value < 0)}{currency[0] if currency else ''}{text}{'%' * ('%' in digits)}"


def _fraction(value: Decimal) -> str:
    fraction = Fraction(value).limit_denominator(1000)
    whole, rest = divmod(abs(fraction), 1)
    return "-" * (value < 0) + (" ".join(str(part) for part in (whole, rest) if part) or "0")
