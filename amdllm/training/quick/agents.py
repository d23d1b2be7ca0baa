"""What an agent worker would do anew for each sample, and need not. The GPU waits while it does."""

import pickle
import threading
from collections.abc import Callable, Mapping
from datetime import date
from functools import lru_cache, wraps
from typing import Any

import hydra

from amdllm.training.quick import internals

REMEMBERED_CHATS = 256  # A prompt's samples come one after the other.


def hasten_agent(worker: Any) -> None:
    internals.make_agent_loops_with(instantiate_plainly)
    internals.count_cores_once()
    if (tokenizer := getattr(worker, "tokenizer", None)) is not None:
        kind = type(tokenizer)
        kind.apply_chat_template = remembering(kind.apply_chat_template)


def instantiate_plainly(config: Mapping[str, Any], **arguments: Any) -> Any:
    """Hydra merges the arguments into a config first, which takes milliseconds."""
    if set(config) - {"name"} != {"_target_"}:
        return hydra.utils.instantiate(config, **arguments)
    name = {"name": config["name"]} if "name" in config else {}
    return _locate(config["_target_"])(**name | arguments)


_locate = lru_cache(hydra.utils.get_object)


def remembering(apply_template: Callable[..., Any]) -> Callable[..., Any]:
    """verl renders a prompt once for each of its samples, and beside it four chats that never change."""
    lock, answers = threading.Lock(), dict[tuple, bytes]()

    @wraps(apply_template)
    def apply(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_plain([args, kwargs]):
            return apply_template(tokenizer, *args, **kwargs)
        key = id(tokenizer), repr([tokenizer.chat_template, args, kwargs]), date.today()  # Templates can give the date.
        with lock:
            answers[key] = answer = answers.pop(key, None) or pickle.dumps(apply_template(tokenizer, *args, **kwargs))
            if len(answers) > REMEMBERED_CHATS:
                del answers[next(iter(answers))]
        return pickle.loads(answer)

    return apply


def _is_plain(value: Any) -> bool:
    """Whether `repr` tells all of it."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
