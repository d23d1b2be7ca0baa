"""A reward for answers that are mathematically equal to the ground truth, by math-verify."""

import logging
import math
import re
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from amdllm.rewards.text import accepted, conclusion, exact, final_answer

# Its own time limits are signals, which fail off the main thread. The caller holds the deadline instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_WORDS = re.compile(r"[^\d\\^=+*/$]*[^\W\d_]{3}[^\d\\^=+*/$]*")
_TIME_OR_DATE = re.compile(r"\d\d?:\d\d(:\d\d)?|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
_PROSE = re.compile(r"\\boxed|####|\$.+\$|\\\(|([^\W\d_]{2,}\W+){3}", re.DOTALL)
_NOT_BARE = re.compile(r"[\n$]|\\[(\[]|(?<![\\\w])[^\W\d_]{2,}(?![\w(])")
_UNIT = re.compile(r"\\(text|mbox|mathrm)|^[-\d.,]+ [a-zA-Z]|[\d}] [a-zA-Z]{3}|[\d} ]([cmk]m|[km]g|ml|ft|lbs?|oz)\b")
_MIXED_FRACTION = re.compile(r"(\d) +(\d+)/(\d+)")
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}")


def compute_score(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """The ground truth is a number, an expression, a worked solution that ends in one, or words."""
    if exact(solution_str, ground_truth):
        return 1.0
    truths = [parsed for truth in accepted(ground_truth) if (parsed := _parse_truth(truth))]
    answer = _parse_response(solution_str) if truths else []
    return float(any(verify(truth, answer, _decimals(truth[0]), timeout_seconds=None) for truth in truths))


def _decimals(truth: Any) -> int:
    """math-verify compares six decimals, by which all small numbers are equal."""
    is_small = getattr(truth, "is_Number", False) and 0 < abs(float(truth)) < 1e-3
    return 3 - math.floor(math.log10(abs(float(truth)))) if is_small else 6


@lru_cache(maxsize=4096)
def _parse_truth(truth: str) -> list[Any]:
    """As arithmetic, 'listen' would equal 'silent', and 3:45 would equal 1:15."""
    if _WORDS.fullmatch(truth) or _TIME_OR_DATE.fullmatch(truth):
        return []
    return _parse_response(truth) if _PROSE.search(truth) else _parse_expression(truth)


def _parse_response(response: str) -> list[Any]:
    """math-verify finds an expression only between LaTeX's delimiters, and takes 1 for a bare 1+x^2."""
    marked = final_answer(response).strip()
    is_bare = 0 < len(marked) < 200 and not _NOT_BARE.search(marked)
    return _parse_expression(marked) if is_bare else _parse(conclusion(response), marked)


def _parse_expression(text: str) -> list[Any]:
    text = f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else _MIXED_FRACTION.sub(r"\1\\frac{\2}{\3}", text)
    text = text.replace("\\%", "%").replace("\N{MINUS SIGN}", "-")
    return _parse(f"${text}$", text)


def _parse(text: str, answer: str) -> list[Any]:
    """math-verify drops whatever might be a unit, which makes 2 of 2ab, and x+4 of x+4t."""
    normalization = replace(LatexExtractionConfig().normalization_config, units=bool(_UNIT.search(answer)))
    latex = LatexExtractionConfig(normalization_config=normalization)
    return parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None)
