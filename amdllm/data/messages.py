"""Chat messages, as OpenAI and ShareGPT write them, and as they look inside a cell."""

import ast
import json
import re
from typing import Any

from amdllm.data.records import DataError, plain_name

Message = dict[str, Any]
ROLES = {"human": "user", "gpt": "assistant"}
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|style|ground_truth)["']\s*:""")


def unpacked(value: Any, place: str) -> Any:
    """A table holds a list of messages or verl's `reward_model` as JSON, or as pandas prints it."""
    return parsed(value, place) if isinstance(value, str) and _STRUCTURE.match(value) else value


def parsed(text: str, place: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise DataError(place, "starts like JSON but is not")


def as_messages(items: list[Any], place: str) -> list[Message]:
    if not items:
        raise DataError(place, "has no messages")
    return [_as_message(item, f"{place}, message {number}") for number, item in enumerate(items, start=1)]


def _as_message(item: Any, place: str) -> Message:
    if not isinstance(item, dict):
        raise DataError(place, "is not an object with a role and content")
    if "role" not in item or "content" not in item:
        names = {"role": "role", "from": "role", "content": "content", "value": "content"}
        item = {names.get(plain_name(str(key)), key): value for key, value in item.items()}
    role, content = item.get("role"), item.get("content")
    if not isinstance(role, str) or not role.strip():
        raise DataError(place, "has no role")
    if not isinstance(content, str | list) and not item.get("tool_calls"):
        raise DataError(place, "has no text as its content")
    role = role.strip().lower()
    return item | {"role": ROLES.get(role, role)}
