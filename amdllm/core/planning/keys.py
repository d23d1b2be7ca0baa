"""Keys that parse but that nothing reads: misspelt, moved, dead, or behind a switch that is off."""

from typing import Any

from amdllm.core.config.schema import check_own_keys
from amdllm.core.config.shipped import read_conf
from amdllm.core.config.trees import Unset, is_under
from amdllm.core.planning.draft import ROLLOUT, VLLM_OPTIONS, Draft
from amdllm.core.problems import nearest, refusal

FULLY_ASYNC = "async_training"


def check_common_keys(draft: Draft) -> None:
    """The first step of every plan: record unknown keys, and bad values of amdllm's own keys."""
    _translate_fully_async(draft)
    for unknown in (unknown for unknown in draft.job.unknown_keys if not is_under(unknown.key, FULLY_ASYNC)):
        (draft.reject if unknown.is_mistake else draft.advise)(unknown.message, unknown.key, suggest=unknown.suggest)
    check_own_values(draft)


def check_own_values(draft: Draft) -> None:
    for bad in check_own_keys(draft.config):
        draft.reject(bad.message, bad.key, suggest=bad.suggest)


def _translate_fully_async(draft: Draft) -> None:
    """Suggest the nearest asynchronous mode in place of the keys of verl's experimental trainer."""
    given = {unknown.key: unknown.value for unknown in draft.job.unknown_keys}
    if not (keys := [key for key in given if is_under(key, FULLY_ASYNC)]):
        return
    has_pool = given.get("rollout.nnodes") or draft[f"{ROLLOUT}.nnodes"]
    suggest: dict[str, Any] = dict.fromkeys(keys, Unset)
    if draft[mode := "trainer.v1.trainer_mode"] == "sync":
        suggest[mode] = "separate_async" if has_pool else "colocate_async"
    every = given.get(f"{FULLY_ASYNC}.trigger_parameter_sync_step")
    if type(every) is int and every > 0 and suggest.get(mode, draft[mode]) == "separate_async":
        suggest["trainer.v1.separate_async.parameter_sync_step"] = every
    message = (
        "These are keys of verl's experimental fully asynchronous trainer, which amdllm does not run. The V1 trainer's "
        "asynchronous modes are the nearest, and limit staleness by trainer.v1.sampler.max_off_policy_threshold."
    )
    draft.reject(message, *keys, suggest=suggest)


def translate_moved_keys(draft: Draft) -> None:
    moved, written = read_conf("verl_keys.yaml")["moved"], draft.written()
    for key, value in _changed(draft).items():
        old = next((name for name in moved if is_under(key, name)), None)
        new = moved[old] + key.removeprefix(old) if old else None
        if new is None or not draft.is_read(key) or (key in draft.job.stock and written.get(new) == value):
            continue
        if new in draft.job.typed and written.get(new) != value:
            reset = {key: draft.job.stock.get(key, Unset)}
            draft.reject(f"verl reads only {new}, which is {written.get(new)}, not {value}.", key, new, suggest=reset)
        else:
            draft.translate(key, new, value)


def spell_vllm_options(draft: Draft) -> None:
    """Respell vLLM's options with underscores, as the plan looks for them. vLLM takes dashes too."""
    section = f"{VLLM_OPTIONS}."
    for key, value in _changed(draft).items():
        option, dot, rest = key.removeprefix(section).partition(".")
        if not key.startswith(section) or "-" not in option:
            continue
        new = section + option.replace("-", "_") + dot + rest
        if new in draft.job.typed and draft[new] != value:
            draft.reject(
                f"One option of vLLM is given as both {value} and {draft[new]}.", key, new, suggest={key: Unset}
            )
        else:
            draft.rename(key, new, value)


def check_unread_keys(draft: Draft) -> None:
    rules = read_conf("verl_keys.yaml")
    for key in filter(draft.is_read, _changed(draft)):
        reset = {key: draft.job.stock.get(key, Unset)}
        switch = next((switch for name, switch in rules["switched"].items() if is_under(key, name)), None)
        if key in rules["dead"]:
            draft.reject("Nothing in verl's trainer reads this key, so the run would not do it.", key, suggest=reset)
        elif key in rules["idle"]:
            draft.advise("Nothing in verl's trainer reads this key.", key, suggest=reset)
        elif switch and not draft[switch] and not draft.is_given(switch) and draft[key] != 0:
            draft.advise(f"This key has no effect while {switch} is off.", key, suggest={switch: True})


def check_engine_options(draft: Draft) -> None:
    """Reject an engine option that is not under an engine's name, as verl would not pass it on."""
    section, engine = f"{ROLLOUT}.engine_kwargs", draft[f"{ROLLOUT}.name"]
    engines = [*read_conf("values.yaml")["registries"][f"{ROLLOUT}.name"], engine]
    for key, value in _changed(draft).items():
        name = key.removeprefix(f"{section}.")
        first, _, rest = name.partition(".")
        if name != key and first not in engines:
            meant = f"{section}.{engine}.{rest if rest and nearest(first, engines) else name}"
            draft.reject(
                f"No engine is called {first}, so none would get this.", key, suggest={key: Unset, meant: value}
            )


def refuse_supervised_keys(draft: Draft) -> None:
    """Refuse the `fit.*` keys in a job for `train`, which would ignore them."""
    if command := draft["fit.command"]:
        fix = f"amdllm {command}, with the same arguments; there, fit.dry_run=true shows the plan"
        raise refusal(f"This recipe is for `amdllm {command}`.", "recipe", fix=fix)
    for key in sorted(key for key in draft.given if is_under(key, "fit")):
        draft.reject("Only `sft`, `dpo` and `reward_model` read this key.", key, suggest={key: Unset})


def _changed(draft: Draft) -> dict[str, Any]:
    """The given keys whose values differ from their defaults."""
    written, stock = draft.written(), draft.job.stock
    return {key: written[key] for key in sorted(draft.given & written.keys()) if written[key] != stock.get(key)}
