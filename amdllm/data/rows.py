"""From a record, in whichever of the usual shapes, to the row that verl reads."""

import math
from typing import Any

from amdllm.data import gsm8k
from amdllm.data.columns import Columns, no_column
from amdllm.data.json_files import TypedFloat
from amdllm.data.messages import Message, as_messages, parsed, unpacked
from amdllm.data.records import MOST_NESTING, DataError, Reading, Record, Unreadable, too_deep

Row = dict[str, Any]
PLAIN_SOURCE = "amdllm/plain"  # The `data_source` of rows that name none.
VERLS_OWN = ("ability", "agent_name", "images", "videos", "audios")  # Columns that verl reads beside the prompt.


def as_row(record: Record, columns: Columns, reading: Reading, index: int) -> Row:
    fields = {name: _storable(value, record.place) for name, value in record.fields.items()}
    del fields[columns.prompt]
    messages = _prompt(record, columns)
    source = _optional_text(record, columns.data_source)
    for used in (columns.data_source, columns.system, columns.context):
        fields.pop(used or "", None)
    extra_info = _extra_info(fields.pop("extra_info", None), record.place)

    if columns.reward_model:
        del fields[columns.reward_model]
        reward_model = _reward_model(record, columns.reward_model, reading)
        row = {"data_source": source or PLAIN_SOURCE, reading.prompt_key: messages, "reward_model": reward_model}
        fields |= {"extra_info": extra_info} if extra_info else {}
        return row | {name: value for name, value in fields.items() if name not in row}

    reply = messages.pop()["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
    answer = _answer(record, columns, reading, reply)
    fields.pop(columns.answer or "", None)
    if isinstance(answer, str) and (number := gsm8k.final_number(answer)) and source in ("", gsm8k.SOURCE):
        question = messages[-1]["content"]
        if isinstance(question, str):
            extra_info |= {"question": question, "answer": answer}
            messages[-1] = messages[-1] | {"content": gsm8k.instructed(question)}
            source, answer = gsm8k.SOURCE, number
    beside = {name: fields.pop(name) for name in VERLS_OWN if name in fields}
    return {
        "data_source": source or PLAIN_SOURCE,
        reading.prompt_key: messages,
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"index": index, **fields, **extra_info},
        **beside,
    }


def _prompt(record: Record, columns: Columns) -> list[Message]:
    place = _place(record, columns.prompt)
    value = unpacked(record.fields[columns.prompt], place)
    if isinstance(value, list):
        messages = as_messages(_storable(value, place), place)
    else:
        parts = [_required_text(value, place), _optional_text(record, columns.context)]
        messages = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if (system := _optional_text(record, columns.system)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _answer(record: Record, columns: Columns, reading: Reading, reply: Any) -> Any:
    if columns.answer is None and reply is None:
        if reading.needs_answers:
            raise no_column("answer", list(record.fields), None, record.place)
        return ""
    value = record.fields[columns.answer] if columns.answer else reply
    place = _place(record, columns.answer or columns.prompt)
    if isinstance(value, list | dict) and value and not reading.needs_answers:  # For the user's own reward to read.
        return _storable(value, place)
    if isinstance(value, list) and value:
        return [_required_text(choice, place) for choice in value]
    return _required_text(value, place)


def _reward_model(record: Record, column: str, reading: Reading) -> dict[str, Any]:
    place = _place(record, column)
    value = unpacked(record.fields[column], place)
    if not isinstance(value, dict) or "ground_truth" not in value:
        raise DataError(place, "has no ground_truth", 'write it as {"ground_truth": ...}')
    if reading.needs_answers and value["ground_truth"] in (None, ""):
        raise DataError(place, "has an empty ground_truth")
    return _storable(value, place)


def _extra_info(value: Any, place: str) -> dict[str, Any]:
    value = parsed(value, f"{place}, field 'extra_info'") if isinstance(value, str) and value[:1] == "{" else value
    if value and not isinstance(value, dict):
        raise DataError(f"{place}, field 'extra_info'", "is not an object")
    return dict(_storable(value, place) or {})


def _required_text(value: Any, place: str) -> str:
    if text := _text(value, place):
        return text
    raise DataError(place, "is missing or empty")


def _optional_text(record: Record, column: str | None) -> str:
    return _text(record.fields[column], _place(record, column)) if column else ""


def _text(value: Any, place: str) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Unreadable):
        raise DataError(place, value.fault, value.fix)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise DataError(place, "is not text")
    if isinstance(value, bool):
        return str(value).lower()
    return value.text if isinstance(value, TypedFloat) else str(value)


def _storable(value: Any, place: str, depth: int = 1) -> Any:
    """Parquet has no form for an object without fields."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list | dict):
        return value.stored if isinstance(value, Unreadable) else value
    if depth >= MOST_NESTING:
        raise too_deep(place)
    if isinstance(value, list):
        return [_storable(item, place, depth + 1) for item in value]
    return {name: _storable(item, place, depth + 1) for name, item in value.items()} or None


def _place(record: Record, column: str) -> str:
    return f"{record.place}, field '{column}'"
