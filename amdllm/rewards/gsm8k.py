"""A GSM8K reward for small models, which also pays for the answer's format."""

import re
from decimal import Decimal
from typing import Any

FORMAT_SHARE = 0.2
_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
_FORMATTED = re.compile(rf"#### ?\$?{_NUMBER}\.?\s*$")


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> dict[str, float]:
    """`format`: the answer ends in its only `#### <number>`. `acc`: its last number is right, in any format."""
    numbers = re.findall(_NUMBER, solution_str)
    right = bool(numbers) and _value(numbers[-1]) == _value(ground_truth)
    formatted = solution_str.count("####") == 1 and bool(_FORMATTED.search(solution_str))
    score = FORMAT_SHARE * formatted + (1 - FORMAT_SHARE) * right
    return {"score": score, "acc": float(right), "format": float(formatted)}


def _value(number: str) -> Decimal:
    return Decimal(str(number).replace(",", ""))
