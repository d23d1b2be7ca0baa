"""Check the keys of the supervised commands, and `fit.args` against what transformers declares."""

from typing import Any, Literal, get_args, get_origin

from amdllm.core.config.shipped import read_conf
from amdllm.core.config.trees import Unset, is_under, plain
from amdllm.core.config.upstream import dataclass_fields
from amdllm.core.config.validation import Count, number_within
from amdllm.core.planning.draft import GPUS, NODES, Draft
from amdllm.core.planning.keys import check_common_keys
from amdllm.core.problems import error, nearest, refusal, refuse_on_error

ARGS = "fit.args"
RULES = "supervised.yaml"
TRAINING_ARGUMENTS = "transformers.training_args.TrainingArguments"


def check_supervised_keys(draft: Draft, command: str) -> None:
    """The checks that need neither hardware nor files."""
    if (meant := draft["fit.command"] or command) != command:
        raise refusal(f"This recipe is for `amdllm {meant}`.", "recipe", fix=f"amdllm {meant}, with the same arguments")
    _check_unread_keys(draft, command)
    check_common_keys(draft)
    for name in list(draft[ARGS]):
        _check_argument(draft, name)
    for key in (NODES, GPUS):
        draft.check(key, draft[key], Count, default=1)
    for key, (value, reason) in read_conf(RULES)["refused_values"].items():
        if draft[key] == value:
            draft.reject(reason, key, suggest={key: Unset})
    refuse_on_error(draft.problems)
    draft.config.fit.command = command


def keys_read_by(command: str) -> list[str]:
    """The keys and sections that a command reads."""
    read = read_conf(RULES)["read"]
    return [*read["both"], *read[command]]


def _check_unread_keys(draft: Draft, command: str) -> None:
    read, written = keys_read_by(command), draft.written()
    unread = [key for key in sorted(draft.given & written.keys()) if not any(is_under(key, name) for name in read)]
    if len(unread) > 2 and not draft.job.typed.intersection(unread):
        fix = f"+recipe={command}_tiny, or see docs/training.md"
        raise refusal("This recipe is for `amdllm train`.", "recipe", fix=fix)
    for key in unread:
        if key in draft.job.stock and written[key] != draft.job.stock[key]:
            own = read_conf(RULES)["instead"].get(key)
            fix = f"{own}={written[key]} in its place" if own else "leave it out; docs/keys.md has the keys"
            draft.problems.append(error(f"`amdllm {command}` does not read this key.", key, fix=fix))


def _check_argument(draft: Draft, name: str) -> None:
    key, rules = f"{ARGS}.{name}", read_conf(RULES)
    if name in (reserved := rules["reserved"]):
        draft.problems.append(error(f"{name} cannot be set here.", key, fix=f"leave it out: {reserved[name]}"))
        return
    declared, value = _declared_arguments(), plain(draft[key], resolve=False)
    kind = declared.get(name, Any)
    if declared and name not in declared:
        guess = nearest(name, declared.keys() - reserved.keys())
        suggest = {key: Unset} | ({f"{ARGS}.{guess}": value} if guess else {})
        draft.reject(f"transformers' TrainingArguments has no {name}.", key, suggest=suggest)
    elif value is False and get_origin(kind) is Literal and "no" in get_args(kind):  # YAML reads `no` as false.
        draft.set_as_given({key: "no"})
    elif draft.check(key, value, kind) and name in rules["ranges"] and type(value) in (int, float):
        draft.check(key, value, number_within(rules["ranges"][name]))


def _declared_arguments() -> dict[str, Any]:
    """The annotation of each field of TrainingArguments. Empty where transformers cannot be imported."""
    return (dataclass_fields("transformers", TRAINING_ARGUMENTS) or {}).get(TRAINING_ARGUMENTS, {})
