"""Which of a row's columns is the prompt, and which the answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from amdllm.data.records import DataError, Reading, plain_name

# Where a file has several, the first wins.
PROMPT_NAMES = ("prompt", "messages", "question", "problem", "instruction", "query", "conversations", "input")
ANSWER_NAMES = (
    "ground_truth", "answer", "final_answer", "expected_answer", "solution", "target", "label", "output", "response",
    "completion",
)  # fmt: skip


@dataclass(frozen=True)
class Columns:
    prompt: str
    data_source: str | None
    answer: str | None = None
    system: str | None = None
    context: str | None = None  # Alpaca's `input`, which follows its `instruction`.
    reward_model: str | None = None  # The mark of verl's own schema.


def prompt_names(reading: Reading) -> Sequence[str]:
    return [reading.prompt_column] if reading.prompt_column else [reading.prompt_key, *PROMPT_NAMES]


def answer_names(reading: Reading) -> Sequence[str]:
    return [reading.answer_column] if reading.answer_column else ANSWER_NAMES


def find_columns(names: Sequence[str], reading: Reading, place: str) -> Columns:
    def first(wanted: Iterable[str], besides: str | None = None) -> str | None:
        for choice in wanted:
            found = [name for name in names if plain_name(name) == plain_name(choice) and name != besides]
            if len(found) > 1:
                raise DataError(place, f"has both '{found[0]}' and '{found[1]}'", "rename one of them")
            if found:
                return found[0]
        return None

    prompt = first(prompt_names(reading))
    if prompt is None:
        raise no_column("prompt", names, reading.prompt_column, place)
    answer = first(answer_names(reading), besides=prompt)
    if answer is None and reading.answer_column:
        raise no_column("answer", names, reading.answer_column, place)
    if not reading.answer_column and (reward_model := first(["reward_model"])):
        return Columns(prompt, first(["data_source"]), reward_model=reward_model)
    system = first(["system", "system_prompt"], besides=prompt)
    context = first(["input"], besides=answer) if plain_name(prompt) == "instruction" else None
    return Columns(prompt, first(["data_source"]), answer, system, context)


def no_column(role: str, names: Sequence[str], asked: str | None, place: str) -> DataError:
    usual = ", ".join((PROMPT_NAMES if role == "prompt" else ANSWER_NAMES)[:5])
    wanted = f"column '{asked}'" if asked else f"{role} under a usual name ({usual}, ...)"
    listed = ", ".join(repr(name[:40]) for name in names[:12]) or "nothing"
    return DataError(place, f"has no {wanted}. It has {listed}", "NAME", option=f"{role}_column")
