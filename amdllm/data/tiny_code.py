"""Programming tasks that a 135M model can sometimes solve. Nothing is downloaded."""

from collections.abc import Callable
from typing import Any

OPERATIONS: dict[str, Callable[[int, int], Any]] = {
    "x plus {}": lambda x, n: x + n,
    "x minus {}": lambda x, n: x - n,
    "x times {}": lambda x, n: x * n,
    "the remainder of x divided by {}": lambda x, n: x % n,
    "the larger of x and {}": max,
    "the smaller of x and {}": min,
    "whether x is greater than {}": lambda x, n: x > n,
    "whether x is divisible by {}": lambda x, n: x % n == 0,
}
CONSTANTS = {"train": range(2, 66), "test": range(66, 74)}


def rows(split: str) -> list[dict[str, Any]]:
    return [
        {
            "prompt": f"Write a Python function f(x) that returns {what.format(constant)}.",
            "tests": [f"assert f({x}) == {operation(x, constant)}" for x in (1, constant, 3 * constant + 1)],
        }
        for constant in CONSTANTS[split]
        for what, operation in OPERATIONS.items()
    ]
