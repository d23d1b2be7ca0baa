"""The flags of `evaluate`. A flag that is None takes its value from the run that is evaluated."""

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from amdllm.core.flags import COUNT, COUNTS, FlagParser, ValueType, number
from amdllm.data.flags import add_reading_flags
from amdllm.rewards.flags import add_scorer_flags

MODELS = "RUN_OR_MODEL"  # The name of the positional arguments.


def read_flags(argv: Sequence[str]) -> Namespace:
    usage = f"amdllm evaluate {MODELS}... [FLAG ...], as --help lists them"
    parser = FlagParser("evaluate", usage, allow_abbrev=False)
    parser.add_argument("models", nargs="+", metavar=MODELS)
    comparison = parser.add_mutually_exclusive_group()
    comparison.add_argument("--base", metavar=MODELS)
    comparison.add_argument("--no-base", action="store_true")

    parser.add_argument("--data", action="append", metavar="SOURCE")
    add_reading_flags(parser)
    parser.add_typed("--limit", ValueType("N|all", f"`all` or {COUNT.expected}", "all", _limit))

    add_scorer_flags(parser)
    parser.add_argument("--environment", metavar="FILE.py")
    parser.add_argument("--correct", metavar="NAME")
    parser.add_typed("--threshold", ValueType("X", "a number", "1", number(float)))

    for flag in ("--samples", "--max-tokens", "--max-prompt-tokens", "--tp"):
        parser.add_typed(flag, COUNT)
    parser.add_typed("--k", COUNTS)
    parser.add_typed("--temperature", ValueType("X", "a number from 0 up", "1", number(float, lambda t: t >= 0)))
    parser.add_typed("--top-p", ValueType("X", "above 0 and at most 1", "1", number(float, lambda p: 0 < p <= 1)))
    parser.add_typed("--top-k", ValueType("N", "a whole number from 0 up", "0", number(int, lambda k: k >= 0)))
    parser.add_typed("--seed", ValueType("N", "a whole number", "0", number(int)), default=0)
    confidence = ValueType("X", "from 0.5 to below 1", "0.95", number(float, lambda level: 0.5 <= level < 1))
    parser.add_typed("--confidence", confidence, default=0.95)

    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    engine = ValueType("NAME=VALUE", "NAME=VALUE", "gpu_memory_utilization=0.5", _engine_option)
    parser.add_typed("--engine", engine, action="append", default=[])
    parser.add_argument("--out", type=Path, metavar="FILE.jsonl")
    return parser.read(argv)


def _limit(text: str) -> float:
    return math.inf if text == "all" else COUNT.convert(text)


def _engine_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not (name := name.replace("-", "_")).isidentifier():
        raise ValueError(text)
    try:
        return name, yaml.safe_load(value)
    except yaml.YAMLError:
        raise ValueError(text) from None
