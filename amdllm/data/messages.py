"""Chat messages, as OpenAI and ShareGPT write them, and as they look inside a cell."""

import ast
import json
import re
from typing import Any

from amdllm.data.records import DataError, plain_name

Message = dict[str, Any]
ROLES = {"human": "user", "gpt": "assistant"}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}\s+\{""")


def unpacked_messages(value: Any, place: str) -> Any:
    return _parsed(value, place) if isinstance(value, str) and _MESSAGES.match(value) else value


def unpacked_object(value: Any, place: str) -> Any:
    return _parsed(value, place) if isinstance(value, str) and value.startswith("{") else value


def _parsed(text: str, place: str) -> Any:
    """A cell holds a structure as JSON, or as pandas prints it."""
    for parse in (json.loads, _python_literal):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise DataError(place, "starts like JSON but is not")


def _python_literal(text: str) -> Any:
    """numpy, in whose arrays pandas keeps Parquet's lists, prints no commas between the items."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text))


def as_messages(items: list[Any], place: str) -> list[Message]:
    if not items:
        raise DataError(place, "has no messages")
    messages = [as_message(item, f"{place}, message {number}") for number, item in enumerate(items, start=1)]
    if any(message["role"] == "user" and message["content"] for message in messages):
        return messages
    for message in messages:  # Many chat templates pass over a role that they do not know.
        if message["role"] not in USUAL_ROLES:
            raise DataError(place, f"has the role '{message['role']}', and no user", "name that role 'user'")
        if message["role"] == "user":
            raise DataError(place, "has an empty message from the user")
    return messages


def as_message(item: Any, place: str) -> Message:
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
    return item | {"role": ROLES.get(role, role), "content": content}
