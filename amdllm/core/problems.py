"""Problems with the input, each with its fix, and the exceptions that end a command."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    message: str
    keys: tuple[str, ...]
    fix: str

    def __str__(self) -> str:
        keys = [f"  {', '.join(self.keys)}"] if self.keys else []
        return "\n".join([f"{self.severity}: {self.message}", *keys, f"  fix: {self.fix}"])


def error(message: str, *keys: str, fix: str) -> Problem:
    return Problem("error", message, keys, fix)


def warning(message: str, *keys: str, fix: str) -> Problem:
    return Problem("warning", message, keys, fix)


def has_error(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


class Refusal(Exception):
    """The input cannot be run. Commands exit with status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RunFailure(Exception):
    """The work began and could not finish. Commands exit with status 1."""


def refusal(message: str, *keys: str, fix: str) -> Refusal:
    return Refusal(error(message, *keys, fix=fix))


def refuse_on_error(problems: Collection[Problem]) -> None:
    """If any of the problems is an error, raise a refusal with all of them."""
    if has_error(problems):
        raise Refusal(*problems)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word, list(choices), n=1, cutoff=0.75)), None)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def shortened(text: str, limit: int = 2000) -> str:
    """Cut the middle out of a long text, since a prompt ends in its question and a response in its result."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-(limit // 2) :]}"


def first_line(cause: BaseException) -> str:
    return str(cause).strip().partition("\n")[0]


def reading_fault(cause: Exception) -> str:
    """Why a file could not be read, without the path that an OSError repeats."""
    return getattr(cause, "strerror", None) or first_line(cause)
