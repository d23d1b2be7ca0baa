"""The reader of key=value overrides. It follows Hydra's grammar, but paths and patterns need no quotes.

`core.flags` is the reader for the commands that take flags.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from amdllm.core.config.limits import MAX_DEPTH
from amdllm.core.config.trees import is_under
from amdllm.core.problems import refusal

CONFIG_FLAGS = {
    "--config-name": "config_name",
    "-cn": "config_name",
    "--config-path": "config_path",
    "-cp": "config_path",
}
SWEEP_FLAGS = ("--multirun", "-m", "hydra.mode=MULTIRUN")
PATH_KEY = re.compile(r"(^|\.)(model|replay|gemms|tuning_run|encoding)$|[._](path|dir|files|column)$")
PATTERN_KEYS = ("scoring.pattern", "scoring.format", "prepare.prompt_template", "judge.rubric")


@dataclass
class Arguments:
    overrides: list[Override] = field(default_factory=list)
    recipe: str | None = None
    modes: list[str] = field(default_factory=list)
    model: str | None = None  # verl has a config group of this name, so Hydra would look for a file.
    config_name: str = "ppo_trainer"
    config_path: str | None = None


def read_arguments(argv: Sequence[str]) -> Arguments:
    arguments, remaining = Arguments(), iter(argv)
    for arg in remaining:
        key, equals, value = arg.partition("=")
        if key in CONFIG_FLAGS:
            setattr(arguments, CONFIG_FLAGS[key], value if equals else next(remaining, ""))
        elif arg in SWEEP_FLAGS:
            raise refusal("This command runs no sweeps.", fix=f"leave out {arg}, and give each key one value")
        elif key.startswith("-"):
            raise refusal(f"{key} is not an option.", fix="give settings as key=value; --help has examples")
        elif equals and key.lstrip("+") == "mode":
            arguments.modes += _mode_names(unquote(value))
        elif equals and key.lstrip("+") in ("recipe", "model"):
            setattr(arguments, key.lstrip("+"), unquote(value))
        elif equals or key.startswith("~"):
            arguments.overrides.append(_parse(key, value))
        else:
            raise refusal(f"'{arg}' is not a setting.", fix=f"write key=value, or +recipe={arg} for a recipe")
    return arguments


def take_literal(argv: Sequence[str], *keys: str) -> tuple[dict[str, str], list[str]]:
    """Split off the overrides of these keys and sections, and return them with the rest of argv.

    Their values are neither parsed nor interpolated, so shell text stays as typed.
    """
    taken, rest = {}, []
    for arg in argv:
        if any(is_under(key_of(arg), key) for key in keys):
            taken[key_of(arg)] = arg.partition("=")[2]
        else:
            rest.append(arg)
    return taken, rest


def key_of(arg: str) -> str:
    return arg.lstrip("+").partition("=")[0]


def list_items(text: str) -> list[str]:
    """The items of `[a,b]` or `a,b`, unquoted."""
    return [unquote(item.strip()) for item in text.removeprefix("[").removesuffix("]").split(",") if item.strip()]


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def unquote(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].replace(f"\\{text[0]}", text[0]) if is_quoted else text


def _parse(key: str, value: str) -> Override:
    """Parse an override as Hydra does, and fall back to taking its value as text."""
    parser = OverridesParser.create()
    literal = f"{key}={quote(value)}"
    if key.lstrip("+") in PATTERN_KEYS and value != "null":
        return parser.parse_override(f"{key}={quote(unquote(value))}")
    if value.startswith("[") and value.endswith("]"):
        literal = f"{key}=[{','.join(quote(unquote(item.strip())) for item in value[1:-1].split(','))}]"
    depths = accumulate((character in "[{") - (character in "]}") for character in value)
    if max(depths, default=0) + key.count(".") > MAX_DEPTH:
        raise refusal(f"The value of {key:.80} is nested more than {MAX_DEPTH} levels deep.", fix="flatten it")
    is_path = PATH_KEY.search(key.lstrip("+"))
    try:
        override = parser.parse_override(key if key.startswith("~") and not value else f"{key}={value}")
        if not (is_path and (override.is_sweep_override() or isinstance(override.value(), int | float))):
            if override.is_sweep_override():
                fix = f"--multirun for a run with each, {key}=[{value}] for a list, or quote it"
                raise refusal(f"{value} is several values.", key, fix=fix)
            return override
    except HydraException:
        pass
    try:
        return parser.parse_override(literal)
    except HydraException:
        raise refusal(f"'{key}' is not a key.", fix="write section.key=value") from None


def _mode_names(value: str) -> list[str]:
    if value.startswith("[") and value.endswith("]"):
        return list_items(value)
    if "," in value:
        raise refusal(f"{value} is several values.", "mode", fix=f"'+mode=[{value}]' for all of them in one run")
    return [value]
