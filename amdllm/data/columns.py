"""Which of a row's columns is the prompt, and which the answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from amdllm.data.records import DataError, Reading, plain_name

# Where a file has several, the first wins.
PROMPT_NAMES = (
    "prompt", "messages", "question", "problem", "instruction", "query", "conversations", "input", "prompts",
    "questions", "problems", "conversation",
)  # fmt: skip
ANSWER_NAMES = (
    "ground_truth", "answer", "final_answer", "expected_answer", "solution", "target", "label", "output", "response",
    "completion", "answers", "solutions",
)  # fmt: skip
CHOSEN_NAMES = ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output", "accepted")
REJECTED_NAMES = ("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output")
# A prompt may make no sense without these, so the user is told that they are no part of it.
TELLING_NAMES = ("question", "problem", "context", "passage", "choices", "options")


@dataclass(frozen=True)
class Columns:
    prompt: str
    data_source: str | None
    others: Sequence[str]  # Those that have no part here, `extra_info` aside.
    answer: str | None = None
    system: str | None = None
    context: str | None = None  # Alpaca's `input`, which follows its `instruction`.
    reward_model: str | None = None  # The mark of verl's own schema.


def prompt_names(reading: Reading) -> Sequence[str]:
    return [reading.prompt_column] if reading.prompt_column else [reading.prompt_key, *PROMPT_NAMES]


def answer_names(reading: Reading) -> Sequence[str]:
    return [reading.answer_column] if reading.answer_column else ANSWER_NAMES


def header_names(reading: Reading) -> tuple[Sequence[str], Sequence[str]]:
    """Those of which a table must have one, and those of which it mostly has one as well."""
    if reading.shape != "preferences":
        return prompt_names(reading), [*answer_names(reading), "reward_model"]
    chosen, rejected = reading.chosen_column, reading.rejected_column
    return [chosen] if chosen else CHOSEN_NAMES, [rejected] if rejected else REJECTED_NAMES


def first_named(
    names: Sequence[str], wanted: Iterable[str], place: str, besides: Sequence[str | None] = ()
) -> str | None:
    for choice in map(plain_name, wanted):
        found = [name for name in names if plain_name(name) == choice and name not in besides]
        if len(found) > 1:
            raise DataError(place, f"has both '{found[0]}' and '{found[1]}'", "rename one of them")
        if found:
            return found[0]
    return None


def prompt_columns(
    names: Sequence[str], reading: Reading, place: str, prompt: str | None = None, answer: str | None = None
) -> Columns | None:
    """The prompt's own column, unless that is known, with those of its system message and its context."""
    if not (prompt := prompt or first_named(names, prompt_names(reading), place)):
        return None
    system = first_named(names, ["system", "system_prompt"], place, besides=[prompt, answer])
    context = first_named(names, ["input"], place, besides=[answer]) if plain_name(prompt) == "instruction" else None
    return Columns(prompt, None, (), answer, system, context)


def unmapped(reading: Reading) -> Reading:
    """One mapping serves all of a job's sources, and is not meant for those whose columns are known."""
    return replace(reading, prompt_column=None, answer_column=None, chosen_column=None, rejected_column=None)


def find_columns(names: Sequence[str], reading: Reading, place: str) -> Columns:
    first = partial(first_named, names, place=place)

    def others(*used: str | None) -> list[str]:
        return [name for name in names if name not in (*used, "extra_info")]

    reward_model, mapped = first(["reward_model"]), filter(None, (reading.prompt_column, reading.answer_column))
    if reward_model and not first(mapped):
        reading = unmapped(reading)
    prompt = first(prompt_names(reading))
    if prompt is None:
        raise no_column("prompt", names, reading.prompt_column, place)
    answer = first(answer_names(reading), besides=[prompt])
    if answer is None and reading.answer_column:
        raise no_column("answer", names, reading.answer_column, place)
    source = first(["data_source"])
    if reward_model and not reading.answer_column:
        return Columns(prompt, source, others(prompt, source, reward_model), reward_model=reward_model)
    parts = prompt_columns(names, reading, place, prompt, answer)
    assert parts, "the prompt is known"
    return replace(parts, data_source=source, others=others(prompt, source, answer, parts.system, parts.context))


def describe(columns: Columns) -> str:
    parts = [name for name in (columns.system, columns.prompt, columns.context) if name]
    unused = [name for name in columns.others if plain_name(name) in TELLING_NAMES]
    without = f" without {_listed(unused)}" if unused else ""
    answers = f"answers from '{columns.answer}'" if columns.answer else "with no answer column"
    return f"prompts from {_listed(parts)}{without}, {answers}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)


def no_column(role: str, names: Sequence[str], asked: str | None, place: str, usual: Sequence[str] = ()) -> DataError:
    usual = usual or {"prompt": PROMPT_NAMES, "answer": ANSWER_NAMES, "chosen": CHOSEN_NAMES}[role]
    what = role if role in ("prompt", "answer") else f"{role} answer"
    wanted = f"column '{asked}'" if asked else f"{what} under a usual name ({', '.join(usual[:5])}, ...)"
    listed = ", ".join(repr(name[:40]) for name in names[:12]) or "nothing"
    fault = f"has no {wanted}. It has {listed}"
    if what == role and not asked and {"chosen", "rejected"} <= set(map(plain_name, names)):
        return DataError(
            place, fault, "such pairs are for `amdllm reward_model` and `amdllm prepare --for reward_model`"
        )
    return DataError(place, fault, "NAME", option=f"{role}_column")
