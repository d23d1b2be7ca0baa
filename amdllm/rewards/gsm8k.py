"""A GSM8K reward for small models, which also pays for the answer's format."""

import re
from decimal import Decimal
from typing import Any

from amdllm.rewards.text import accepted

FORMAT_SHARE = 0.2
_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
_FORMATTED = re.compile(rf"#### ?\$?{_NUMBER}\.?\s*$")


def compute_score(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """`format`: the answer ends in its only `#### <number>`. `acc`: its last number is right, in any format."""
    truths = [_true_value(truth) for truth in accepted(ground_truth)]
    numbers = re.findall(_NUMBER, solution_str)
    right = bool(numbers) and _value(numbers[-1]) in truths
    formatted = solution_str.count("####") == 1 and bool(_FORMATTED.search(solution_str))
    score = FORMAT_SHARE * formatted + (1 - FORMAT_SHARE) * right
    return {"score": score, "acc": float(right), "format": float(formatted)}


def _true_value(truth: str) -> Decimal:
    """A number, or a worked solution that ends in `#### <number>`."""
    number = truth.rpartition("####")[2].strip().removeprefix("$")
    if not re.fullmatch(_NUMBER, number):
        raise ValueError(f"the gsm8k scorer takes a number as the ground truth, not {truth!r:.80}")
    return _value(number)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
