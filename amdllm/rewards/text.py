"""Rewards that compare text: exact match, a pattern that picks the answer out, and a format."""

import re
import unicodedata
from typing import Any

_MARKED = re.compile(r"<answer>(.*?)</answer>|####([^\n]*)|\banswer(?: is:?|:)([^\n]*)", re.IGNORECASE | re.DOTALL)
_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm)\{(.*)\}|\*\*(.*)\*\*|\$(.*)\$", re.DOTALL)


def exact(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if the whole response, or its final answer, is the ground truth."""
    return float(is_among(solution_str, ground_truth) or is_among(final_answer(solution_str), ground_truth))


def by_pattern(pattern: re.Pattern[str], solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if the last match is the ground truth: its first group that took part, or all of it."""
    matches = list(pattern.finditer(solution_str))
    return float(bool(matches) and is_among(_captured(matches[-1]), ground_truth))


def in_format(pattern: re.Pattern[str], solution_str: str, **_: Any) -> float:
    return float(bool(pattern.search(solution_str)))


def final_answer(response: str) -> str:
    """The last \\boxed{}; or else the last <answer>, #### or 'Answer:'; or else the whole response."""
    if (start := response.rfind("\\boxed{")) >= 0:
        start, depth = start + len("\\boxed{"), 1
        for end in range(start, len(response)):
            depth += {"{": 1, "}": -1}.get(response[end], 0)
            if not depth:
                return response[start:end]
    marks = list(_MARKED.finditer(response))
    return _captured(marks[-1]) if marks else response


def is_among(answer: str, ground_truth: Any) -> bool:
    return _plain(answer) in map(_plain, accepted(ground_truth))


def accepted(ground_truth: Any) -> list[str]:
    """A list names several right answers."""
    several = hasattr(ground_truth, "__len__") and not isinstance(ground_truth, str | dict)
    return [str(truth) for truth in (ground_truth if several else [ground_truth])]


def _captured(match: re.Match[str]) -> str:
    return next((group for group in match.groups() if group is not None), match[0])


def _plain(text: str) -> str:
    """Letter case, runs of spaces, emphasis and a closing full stop make no difference."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
    wrapped = _WRAPPED.fullmatch(text)
    return (_captured(wrapped) if wrapped else text).strip().replace("\\%", "%")
