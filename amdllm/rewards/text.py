"""Rewards that compare text: exact match, a pattern that picks the answer out, and a format."""

import re
import string
import unicodedata
from typing import Any

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|$)", re.IGNORECASE | re.DOTALL)
_MARK = re.compile(r"####|\banswer(?: is\b:?|\**:)", re.IGNORECASE)
_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm)\{(.*)\}|\$(.*)\$|\\\((.*)\\\)", re.DOTALL)


def exact(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if the whole response, or its final answer, is the ground truth."""
    return float(is_among(solution_str, ground_truth) or is_among(final_answer(solution_str), ground_truth))


def by_pattern(pattern: re.Pattern[str], solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if the last match is the ground truth: its first group that took part, or all of it."""
    matches = list(pattern.finditer(solution_str))
    return float(bool(matches) and is_among(_captured(matches[-1]), ground_truth))


def in_format(pattern: re.Pattern[str], solution_str: str, **_: Any) -> float:
    return float(bool(pattern.search(solution_str)))


def conclusion(response: str) -> str:
    """What follows the thinking, and of that the last <answer>, whose closing tag may have been a stop word."""
    said = response.rpartition("</think>")[2]
    return [said, *_TAGGED.findall(said)][-1]


def final_answer(response: str) -> str:
    """Of the conclusion: the last \\boxed{}; or else what follows the last #### or 'Answer:'; or else all."""
    response = conclusion(response)
    if (start := response.rfind("\\boxed{")) >= 0:
        start, depth = start + len("\\boxed{"), 1
        for end in range(start, len(response)):
            depth += {"{": 1, "}": -1}.get(response[end], 0)
            if not depth:
                return response[start:end]
    *before, last = _MARK.split(response)
    line, _, following = last.partition("\n") if before else (last, "", "")
    return _unadorned(line) or _unadorned(following)


def is_among(answer: str, ground_truth: Any) -> bool:
    return any(_plain(answer) == (_plain(truth) or truth) for truth in accepted(ground_truth))


def accepted(ground_truth: Any) -> list[str]:
    """A list names several right answers."""
    several = hasattr(ground_truth, "__len__") and not isinstance(ground_truth, str | dict)
    truths = ground_truth if several else [ground_truth]
    return [str(truth) for truth in truths if truth is not None and str(truth).strip()]


def _captured(match: re.Match[str]) -> str:
    return next((group for group in match.groups() if group is not None), match[0])


def _plain(text: str) -> str:
    """Letter case, runs of spaces, emphasis and a closing full stop make no difference."""
    text = _unadorned(" ".join(unicodedata.normalize("NFC", text).casefold().split()))
    wrapped = _WRAPPED.fullmatch(text)
    return (_captured(wrapped) if wrapped else text).strip().replace("\\%", "%")


def _unadorned(text: str) -> str:
    """Without Markdown's bold around it, or a closing full stop."""
    edges = string.whitespace + ("*" if "**" in text else "")
    return text.strip().removesuffix(".").strip(edges).removesuffix(".")
