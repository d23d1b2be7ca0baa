"""A spreadsheet's cell as text, with each number as its format shows it was typed."""

import datetime
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from openpyxl.utils.escape import unescape

from amdllm.data.records import Unreadable, error_cell

KEPT_DIGITS = 15  # Of a number, by every spreadsheet.
AS_TEXT = "format the column as Text, and type the value again"
_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[_*\\].')
_BRACKETS = re.compile(r"\[(?:\$([^\]-]*))?[^\]]*\]")  # A colour, or a currency and its locale: [$€-407].
_CURRENCY = re.compile(r"[A-Z]*[$€£¥]")


def as_typed(cell: Any) -> str | Unreadable:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return error_cell(value)
    if cell.data_type == "f":
        return Unreadable("is a formula that was never calculated", "open the file in a spreadsheet and save it")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _date(value, cell.number_format)
    number = Decimal(f"{value:.{KEPT_DIGITS}g}" if isinstance(value, float) else value)
    if _has_lost_digits(number):
        return Unreadable(f"is stored as {number:f}, with only {KEPT_DIGITS} digits kept", AS_TEXT, f"{number:f}")
    return _number(number, cell.number_format)


def _has_lost_digits(number: Decimal) -> bool:
    """1E+20 was surely meant. The last few of the digits that were kept may happen to be zeros too."""
    significant = len(number.normalize().as_tuple().digits)
    return abs(number) >= 10**KEPT_DIGITS and KEPT_DIGITS - 3 <= significant <= KEPT_DIGITS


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
    return "-" * (value < 0) + _with_currency(text, first) + "%" * ("%" in digits)


def _with_currency(text: str, form: str) -> str:
    form = _BRACKETS.sub(lambda found: found[1] or "", form)
    if not (currency := _CURRENCY.search(form)):
        return text
    comes_first = re.search(r"[0#]", form[currency.end() :])
    return f"{currency[0]}{text}" if comes_first else f"{text} {currency[0]}"


def _fraction(value: Decimal) -> str:
    fraction = Fraction(value).limit_denominator(1000)
    if not math.isclose(fraction, value, rel_tol=1e-12):
        return f"{value:f}"
    whole, rest = divmod(abs(fraction), 1)
    return "-" * (value < 0) + (" ".join(str(part) for part in (whole, rest) if part) or "0")
