"""A whole table in one JSON object, as pandas and web services write it."""

from collections.abc import Iterable
from typing import Any

from amdllm.data.columns import header_names
from amdllm.data.records import DataError, Reading, Record, plain_name

Fields = dict[str, Any]


def unwrapped(whole: Record, reading: Reading) -> list[Record]:
    """The rows of a file's only object, which may also be just one row."""
    prompts = set(map(plain_name, header_names(reading)[0]))
    fields = whole.fields
    named = {name for name in fields if plain_name(name) in prompts}
    tables = [name for name, rows in fields.items() if isinstance(rows, list) and _are_rows(rows, prompts)]
    if len(tables) > 1 and not named:
        raise DataError(whole.place, f"holds several tables: {', '.join(tables)}", "give each a file of its own")
    if tables and named <= set(tables):
        rows = fields[tables[0]]
    elif named:
        rows = _by_column(fields) if all(_is_column(fields[name]) for name in named) else []
    elif _are_rows(fields.values(), prompts):
        rows = list(fields.values())
    else:
        rows = _split(fields)
    size = whole.size // max(len(rows), 1)
    return [Record(f"{whole.place}, item {number}", row, size) for number, row in enumerate(rows, start=1)] or [whole]


def _are_rows(items: Iterable[Any], prompts: set[str]) -> bool:
    rows = list(items)
    are_objects = all(isinstance(row, dict) for row in rows)
    return bool(rows) and are_objects and not prompts.isdisjoint(map(plain_name, rows[0]))


def _is_column(value: Any) -> bool:
    """Of prompts. A list of objects is one prompt's messages, and an object with content is one message."""
    if isinstance(value, list):
        return not any(isinstance(item, dict) for item in value)
    return isinstance(value, dict) and "content" not in value


def _by_column(fields: Fields) -> list[Fields]:
    """{"question": [...]}, or {"question": {"0": ...}}, which is what `DataFrame.to_json` writes by default."""
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in fields.items()}
    first = next(iter(columns.values()))
    if not all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in columns.values()):
        return []
    return [{name: cells[key] for name, cells in columns.items()} for key in first]


def _split(fields: Fields) -> list[Fields]:
    """{"columns": [...], "data": [[...], ...]}."""
    names, rows = fields.get("columns"), fields.get("data")
    if not isinstance(names, list) or not isinstance(rows, list):
        return []
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return []
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]
