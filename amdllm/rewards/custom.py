"""The user's own function, named as in verl: by pkg://MODULE, file://PATH or a path."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def file_of(path: str) -> Path | None:
    return None if path.startswith("pkg://") else Path(path.removeprefix("file://"))


def load_function(path: str, name: str, further_arguments: Iterable[str]) -> Callable[..., Any]:
    module = _load_module(path)
    if not callable(function := getattr(module, name, None)):
        functions = inspect.getmembers(module, inspect.isfunction)
        others = ", ".join(other for other, found in functions if found.__module__ == module.__name__) or "none"
        raise LookupError(f"reward.custom_reward_function.name is {name}, and the module's functions are: {others}")
    _require_keywords(function, name, [*ARGUMENTS, *further_arguments])
    return function


def _load_module(path: str) -> ModuleType:
    if not (file := file_of(path)):
        return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
    spec = importlib.util.spec_from_file_location("users_reward", file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _require_keywords(function: Callable[..., Any], name: str, keywords: list[str]) -> None:
    """Leaving out those that it lacks would leave a parameter under another name at its default, unnoticed."""
    try:
        inspect.signature(function, follow_wrapped=False).bind_partial(**dict.fromkeys(keywords))
    except TypeError as cause:
        raise TypeError(f"verl calls {name}({', '.join(keywords)}) by keyword, and it {cause}") from None
