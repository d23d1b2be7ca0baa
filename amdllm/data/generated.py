"""Sources whose rows are generated: `reasoning-gym:TASK`, `verifiers:TASKSET` and `seeds:COUNT`.

Options follow the name, as in `reasoning-gym:chain_sum:size=500:max_terms=3`.
"""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import yaml

from amdllm.core.problems import first_line
from amdllm.data.records import DataError, Record

Row = dict[str, Any]
# Seeds count up from the first, so training and validation never share one.
FIRST_SEED, SIZE = {True: 0, False: 10**9}, {True: 10_000, False: 500}  # By whether the rows are for training.
MAX_ROWS = 10**7
# A small task draws the same question from many seeds, so one question in four is kept for validation alone.
HELD_OUT_ONE_IN = 4
MAX_DRAWS = 64  # The datasets of `size` problems that are drawn, at most, to fill one split.
ANSWER_INSTRUCTION = "Put your final answer between <answer> and </answer>."
PACKAGES = {"reasoning-gym": "reasoning-gym", "verifiers": "'verifiers>=0.4'"}


def is_generated(name: str) -> bool:
    return name.partition(":")[0] in GENERATORS and ":" in name


def generate(name: str, is_training: bool) -> Iterator[Record]:
    kind, subject, *settings = name.split(":")
    if not all(re.fullmatch(r"\w+=.+", setting) for setting in settings):
        raise DataError(name, "has an option that is not NAME=VALUE", f"write it as {kind}:{subject}:size=1000")
    try:
        options = {key: yaml.safe_load(value) for key, _, value in (setting.partition("=") for setting in settings)}
        for number, row in enumerate(GENERATORS[kind](subject, options, is_training), 1):
            yield Record(f"{name}, row {number}", row, 0)
    except Exception as cause:  # A task's own code may raise anything.
        is_missing = isinstance(cause, ModuleNotFoundError) and cause.name == kind.replace("-", "_")
        fix = f"pip install {PACKAGES[kind]}" if is_missing else "correct its name or options"
        raise DataError(name, f"cannot be generated: {first_line(cause).rstrip('.')}", fix) from None


def _from_reasoning_gym(task: str, options: dict[str, Any], is_training: bool) -> Iterator[Row]:
    import reasoning_gym

    is_split = "seed" not in options
    options = {"size": SIZE[is_training], "seed": FIRST_SEED[is_training]} | options
    size = _checked_size(options["size"])
    seeds = [FIRST_SEED[is_training] + size * draw for draw in range(MAX_DRAWS)] if is_split else [options["seed"]]
    drawn = (entry for seed in seeds for entry in reasoning_gym.create_dataset(task, **options | {"seed": seed}))
    kept = (entry for entry in drawn if not is_split or _is_held_out(entry["question"]) != is_training)
    for index, entry in enumerate(islice(kept, size)):
        prompt = [{"role": "user", "content": f"{entry['question'].strip()}\n\n{ANSWER_INSTRUCTION}"}]
        extra_info = {"index": index, "entry": repr(_as_literal(entry)), "options": json.dumps(options)}
        yield _row(f"reasoning-gym/{task}", prompt, str(entry["answer"] or ""), extra_info)


def _is_held_out(question: str) -> bool:
    return zlib.crc32(question.strip().encode()) % HELD_OUT_ONE_IN == 0


def _as_literal(value: Any) -> Any:
    """What `ast.literal_eval` can read back. JSON would lose the tuples and numeric keys that verifiers compare."""
    if isinstance(value, dict):
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_literal, value))
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return value if value is None or type(value) in (bool, int, str) else str(value)


def _from_verifiers(taskset_id: str, options: dict[str, Any], _: bool) -> Iterator[Row]:
    from amdllm.data.verifiers import open_taskset, prompt_of

    skip, size = options.pop("skip", 0), options.pop("size", None)
    taskset = open_taskset(config := {"id": taskset_id, **options}).skip(skip)
    if size is None and not taskset.bounded:
        raise ValueError("it is infinite, so it needs the option size")
    for task in taskset if size is None else taskset.take(_checked_size(size)):
        extra_info = {"index": task.data.idx, "taskset": json.dumps(config), "task": task.data.model_dump_json()}
        yield _row(f"verifiers/{taskset_id}", prompt_of(task), "", extra_info)


def _from_seeds(count: str, options: dict[str, Any], is_training: bool) -> Iterator[Row]:
    """Rows for an environment that makes up its own tasks."""
    first = options.pop("seed", FIRST_SEED[is_training])
    if options:
        raise ValueError("its only option is seed")
    for index in range(_checked_size(int(count) if count.isdecimal() else count)):
        prompt = [{"role": "user", "content": f"Episode {first + index}"}]
        yield _row("amdllm/seeds", prompt, "", {"index": index, "seed": first + index})


def _checked_size(size: Any) -> int:
    if type(size) is not int or not 0 < size <= MAX_ROWS:
        raise ValueError(f"its size must be from 1 to {MAX_ROWS:,}, not {size}")
    return size


def _row(source: str, prompt: list[Row], ground_truth: str, extra_info: Row) -> Row:
    reward_model = {"style": "rule", "ground_truth": ground_truth}
    return {"data_source": source, "prompt": prompt, "reward_model": reward_model, "extra_info": extra_info}


GENERATORS: dict[str, Callable[[str, dict[str, Any], bool], Iterator[Row]]] = {
    "reasoning-gym": _from_reasoning_gym,
    "verifiers": _from_verifiers,
    "seeds": _from_seeds,
}
