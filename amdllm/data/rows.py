"""From a record, in whichever of the usual shapes, to the row that verl reads."""

import math
from decimal import Decimal
from typing import Any

from amdllm.data import gsm8k
from amdllm.data.columns import Columns, no_column
from amdllm.data.json_files import TypedFloat
from amdllm.data.messages import Message, as_messages, unpacked_messages, unpacked_object
from amdllm.data.records import MOST_NESTING, DataError, Reading, Record, Unreadable, too_deep

Row = dict[str, Any]
PLAIN_SOURCE = "amdllm/plain"  # The `data_source` of rows that name none.
VERLS_OWN = ("ability", "agent_name", "images", "videos", "audios")  # Columns that verl reads beside the prompt.


def as_row(record: Record, columns: Columns, reading: Reading, index: int) -> Row:
    if columns.reward_model:
        return _verls_row(record, columns, columns.reward_model, reading)
    messages, source = prompt_of(record, columns), _optional_text(record, columns.data_source)
    reply = messages.pop()["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
    question, answer = messages[-1]["content"], _answer(record, columns, reading, reply)
    extra_info: dict[str, Any] = {"index": index}
    beside: Row = {}
    for name in columns.others:
        (beside if name in VERLS_OWN else extra_info)[name] = storable(record.fields[name], record.place)
    extra_info |= _extra_info(record)
    may_be_gsm8k = source in ("", gsm8k.SOURCE) and isinstance(question, str) and isinstance(answer, str)
    if may_be_gsm8k and (number := gsm8k.final_number(answer)):
        extra_info["question"], extra_info["answer"] = question, answer
        messages[-1]["content"] = gsm8k.instructed(question)
        source, answer = gsm8k.SOURCE, number
    return {
        "data_source": source or PLAIN_SOURCE,
        reading.prompt_key: messages,
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": extra_info,
        **beside,
    }


def _verls_row(record: Record, columns: Columns, reward_model: str, reading: Reading) -> Row:
    row = {
        "data_source": _optional_text(record, columns.data_source) or PLAIN_SOURCE,
        reading.prompt_key: prompt_of(record, columns),
        "reward_model": _reward_model(record, reward_model, reading),
    }
    if extra_info := _extra_info(record):
        row["extra_info"] = extra_info
    return row | {name: storable(record.fields[name], record.place) for name in columns.others if name not in row}


def prompt_of(record: Record, columns: Columns) -> list[Message]:
    place = place_of(record, columns.prompt)
    value = unpacked_messages(record.fields[columns.prompt], place)
    if isinstance(value, list):
        messages = as_messages(storable(value, place), place)
    else:
        text, context = required_text(value, place), _optional_text(record, columns.context)
        messages = [{"role": "user", "content": f"{text}\n\n{context}" if context else text}]
    if (system := _optional_text(record, columns.system)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _answer(record: Record, columns: Columns, reading: Reading, reply: Any) -> Any:
    if columns.answer is None and reply is None:
        if reading.needs_answers:
            raise no_column("answer", list(record.fields), None, record.place)
        return ""
    value = record.fields[columns.answer] if columns.answer else reply
    place = place_of(record, columns.answer or columns.prompt)
    if isinstance(value, str):
        return required_text(value, place)
    if isinstance(value, list) and value and isinstance(value[-1], dict) and value[-1].get("role") == "assistant":
        return required_text(value[-1].get("content"), place)  # TRL's completions are messages.
    if isinstance(value, list | dict) and value and not reading.needs_answers:  # For the user's own reward to read.
        return storable(value, place)
    if isinstance(value, list) and value:
        return [required_text(choice, place) for choice in value]
    return required_text(value, place)


def _reward_model(record: Record, column: str, reading: Reading) -> dict[str, Any]:
    place = place_of(record, column)
    value = unpacked_object(record.fields[column], place)
    if not isinstance(value, dict) or "ground_truth" not in value:
        raise DataError(place, "has no ground_truth", 'write it as {"ground_truth": ...}')
    if reading.needs_answers and value["ground_truth"] in (None, ""):
        raise DataError(place, "has an empty ground_truth")
    return storable(value, place)


def _extra_info(record: Record) -> dict[str, Any]:
    if not record.fields.get("extra_info"):
        return {}
    place = place_of(record, "extra_info")
    value = unpacked_object(record.fields["extra_info"], place)
    if not isinstance(value, dict):
        raise DataError(place, "is not an object", "write it as {...}, or rename the column")
    return storable(value, place) or {}


def required_text(value: Any, place: str) -> str:
    if text := _text(value, place):
        return text
    raise DataError(place, "is missing or empty")


def _optional_text(record: Record, column: str | None) -> str:
    return _text(record.fields[column], place_of(record, column)) if column else ""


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
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, float):  # pandas turns a column of 18 and 2.5 into 18.0 and 2.5.
        return f"{Decimal(repr(value)).normalize():f}"
    return str(value)


def storable(value: Any, place: str, depth: int = 1) -> Any:
    """Parquet has no form for an object without fields."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list | dict):
        return value.stored if isinstance(value, Unreadable) else value
    if depth >= MOST_NESTING:
        raise too_deep(place)
    if isinstance(value, list):
        return [storable(item, place, depth + 1) for item in value]
    return {str(name): storable(item, place, depth + 1) for name, item in value.items()} or None


def place_of(record: Record, column: str) -> str:
    return f"{record.place}, field '{column}'"
