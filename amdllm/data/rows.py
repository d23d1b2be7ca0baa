"""Convert a record in any of the usual shapes to the row that verl reads."""

import re
from typing import Any

from amdllm.data import gsm8k
from amdllm.data.cells import optional_text, place_of, plain_data, required_text, unpacked_object
from amdllm.data.choices import letter_of_index
from amdllm.data.columns import Columns, no_column
from amdllm.data.prompts import attach_images, check_markers, prompt_of
from amdllm.data.records import DataError, Reading, Record, is_empty

Row = dict[str, Any]
PLAIN_SOURCE = "amdllm/plain"  # The `data_source` of rows that name none.
VERL_COLUMNS = (
    "ability",
    "agent_name",
    "videos",
    "audios",
)  # Columns that verl reads beside the prompt and its images.
_WITH_DECIMAL_COMMA = re.compile(r"([^\d(\[{]{0,3}?)([1-9]\d{0,2}(?:[.\s]\d{3})+|\d+)(?:,(\d+))?([^\d)\]}]{0,12})")


def as_row(record: Record, columns: Columns, reading: Reading, index: int) -> Row:
    if columns.reward_model:
        row = _verl_row(record, columns, columns.reward_model, reading)
    else:
        row = _plain_row(record, columns, reading, index)
    check_markers(row, reading, record.place)
    return row


def _plain_row(record: Record, columns: Columns, reading: Reading, index: int) -> Row:
    messages, source = prompt_of(record, columns, reading), optional_text(record, columns.data_source)
    last_response = messages.pop()["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
    verl_columns: Row = {reading.image_key: attach_images(record, columns, messages)} if columns.images else {}
    question, truth = messages[-1]["content"], _ground_truth(record, columns, reading, last_response)
    extra_info: dict[str, Any] = {"index": index}
    for name in columns.others:
        section = verl_columns if name in VERL_COLUMNS and name not in reading.ignore_columns else extra_info
        section[name] = plain_data(record.fields[name], record.place)
    extra_info |= _extra_info(record)
    may_be_gsm8k = source in ("", gsm8k.SOURCE) and isinstance(question, str) and isinstance(truth, str)
    if may_be_gsm8k and (number := gsm8k.final_number(truth)):
        extra_info["question"], extra_info["answer"] = question, truth
        messages[-1]["content"] = gsm8k.instructed(question)
        source, truth = gsm8k.SOURCE, number
    return {
        "data_source": source or PLAIN_SOURCE,
        reading.prompt_key: messages,
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra_info,
        **verl_columns,
    }


def _verl_row(record: Record, columns: Columns, reward_model: str, reading: Reading) -> Row:
    row = {
        "data_source": optional_text(record, columns.data_source) or PLAIN_SOURCE,
        reading.prompt_key: prompt_of(record, columns, reading),
        "reward_model": _reward_model(record, reward_model, reading),
    }
    if extra_info := _extra_info(record):
        row["extra_info"] = extra_info
    return row | {name: plain_data(record.fields[name], record.place) for name in columns.others if name not in row}


def _ground_truth(record: Record, columns: Columns, reading: Reading, last_response: Any) -> Any:
    if columns.target is None and last_response is None:
        if reading.needs_ground_truth:
            raise no_column("ground truth", list(record.fields), None, record.place)
        return ""
    value = record.fields[columns.target] if columns.target else last_response
    place = place_of(record, columns.target or columns.prompt)
    if reading.needs_tests and not reading.needs_ground_truth and (is_empty(value) or value == []):
        return ""  # Many datasets have tests for problems that they have no solution to.
    if columns.target and (letter := letter_of_index(record, columns, reading)):
        return letter
    if isinstance(value, str):
        return _with_decimal_point(required_text(value, place), record, reading, place)
    if isinstance(value, list) and value and isinstance(value[-1], dict) and value[-1].get("role") == "assistant":
        return required_text(value[-1].get("content"), place)  # TRL's completions are messages.
    if isinstance(value, list | dict) and value and not reading.needs_ground_truth:
        return plain_data(value, place)  # For the user's own reward to read.
    if isinstance(value, list) and value:
        return [required_text(choice, place) for choice in value]
    return required_text(value, place)


def _with_decimal_point(truth: str, record: Record, reading: Reading, place: str) -> str:
    is_in_doubt = reading.decimal_comma is None and record.is_from_semicolons and reading.needs_ground_truth
    if not (number := (reading.decimal_comma or is_in_doubt) and _WITH_DECIMAL_COMMA.fullmatch(truth)):
        return truth
    before, whole, decimals, after = number.groups()
    if is_in_doubt and decimals:
        fault = f"is {truth}, and in a file with semicolons the comma may be a decimal sign"
        raise DataError(place, fault, "true|false", option="decimal_comma")
    if is_in_doubt:
        return truth
    return before + "".join(filter(str.isdigit, whole)) + (f".{decimals}" if decimals else "") + after


def _reward_model(record: Record, column: str, reading: Reading) -> dict[str, Any]:
    place = place_of(record, column)
    value = unpacked_object(record.fields[column], place)
    if not isinstance(value, dict) or "ground_truth" not in value:
        raise DataError(place, "has no ground_truth", 'write it as {"ground_truth": ...}')
    if reading.needs_ground_truth and value["ground_truth"] in (None, ""):
        raise DataError(place, "has an empty ground_truth")
    return plain_data(value, place)


def _extra_info(record: Record) -> dict[str, Any]:
    if not record.fields.get("extra_info"):
        return {}
    place = place_of(record, "extra_info")
    value = unpacked_object(record.fields["extra_info"], place)
    if not isinstance(value, dict):
        raise DataError(place, "is not an object", "write it as {...}, or rename the column")
    return plain_data(value, place)
