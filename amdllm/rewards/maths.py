"""A reward for answers that are mathematically equal to the ground truth, by math-verify."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from amdllm.rewards.text import accepted, exact, final_answer

# Its own time limits are signals, which fail off the main thread. The caller holds the deadline instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_WORDS = re.compile(r"[^\d\\^=+*/$]*[^\W\d_]{3}[^\d\\^=+*/$]*")
_PROSE = re.compile(r"\\boxed|\$.+\$|\\\(|([^\W\d_]{2,}\W+){3}", re.DOTALL)
_NOT_BARE = re.compile(r"[\n$]|\\[(\[]|(?<![\\\w])[^\W\d_]{2,}(?![\w(])")
_MIXED_FRACTION = re.compile(r"(\d) +(\d+)/(\d+)")
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}")


def compute_score(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """The ground truth is a number, an expression, a worked solution that ends in one, or words."""
    if exact(solution_str, ground_truth):
        return 1.0
    truths = [parsed for truth in accepted(ground_truth) if (parsed := _parse_truth(truth))]
    answer = _parse_response(solution_str) if truths else []
    return float(any(verify(truth, answer, timeout_seconds=None) for truth in truths))


@lru_cache(maxsize=4096)
def _parse_truth(truth: str) -> list[Any]:
    if _WORDS.fullmatch(truth):  # As products of letters, 'listen' would equal 'silent'.
        return []
    return parse(truth, parsing_timeout=None) if _PROSE.search(truth) else _parse_expression(truth)


def _parse_response(response: str) -> list[Any]:
    """math-verify finds an expression only between LaTeX's delimiters, and takes 1 for a bare 1+x^2."""
    marked = final_answer(response).strip().removesuffix(".")
    is_bare = 0 < len(marked) < 200 and not _NOT_BARE.search(marked)
    untagged = response.replace("<answer>", "\nAnswer: ").replace("</answer>", "\n")
    return _parse_expression(marked) if is_bare else parse(untagged, parsing_timeout=None)


def _parse_expression(text: str) -> list[Any]:
    text = f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else _MIXED_FRACTION.sub(r"\1\\frac{\2}{\3}", text)
    text = text.replace("\\%", "%").replace("\N{MINUS SIGN}", "-")
    return parse(f"${text}$", parsing_timeout=None)
