"""Which scorer a job gets, and how verl is to call it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from amdllm.config.shipped import read_conf
from amdllm.config.trees import Unset
from amdllm.data import gsm8k
from amdllm.planning.datasets import Dataset
from amdllm.planning.draft import Draft
from amdllm.planning.rehearsal import CUSTOM, JUDGE, KEY, PATH, rehearse_scorer
from amdllm.planning.site import Reach
from amdllm.problems import error, nearest
from amdllm.rewards.guard import Guard
from amdllm.rewards.scorer import NAMES, NEED_ANSWERS, Scorer


@dataclass(frozen=True)
class Reward:
    description: str
    guard: Guard | None = None  # Without one, verl calls the scorer itself.


def choose_scorer(draft: Draft) -> Scorer | None:
    """None where verl scores in a way of its own."""
    weights = _given_weights(draft) or {"custom" if draft[PATH] else "by_source": 1.0}
    if "custom" in weights and not draft[PATH]:
        draft.problems.append(
            error("`custom` is the user's own function, and none is named.", KEY, fix=f"{PATH}=FILE.py")
        )
        return None
    if "custom" not in weights and draft[PATH] and not draft[PATH].startswith("pkg://amdllm."):
        draft.reject(f"{KEY} leaves out `custom`, so this function would not be called.", PATH, KEY, mend={PATH: None})
    if draft[KEY] and draft[f"{JUDGE}.enable"] and "custom" not in weights:
        message = "With a scorer named, verl would load the reward model and never ask it."
        draft.reject(message, KEY, f"{JUDGE}.enable", mend={f"{JUDGE}.enable": False})
    usable = [_is_usable_pattern(draft, name) for name in ("pattern", "format") if name in weights]
    if not all(usable):
        return None
    by_verl = draft[f"{JUDGE}.enable"] or draft["reward.sandbox_fusion.url"]
    if not draft[KEY] and (_own_manager(draft) or (by_verl and not draft[PATH])):
        return None
    kwargs: Any = OmegaConf.to_container(draft[f"{CUSTOM}.reward_kwargs"] or OmegaConf.create(), resolve=True)
    return Scorer(
        weights, draft["scoring.pattern"], draft["scoring.format"], draft[PATH], draft[f"{CUSTOM}.name"], kwargs
    )


def needs_answers(scorer: Scorer | None) -> bool:
    return bool(scorer and scorer.weights.keys() & NEED_ANSWERS)


def plan_reward(
    draft: Draft, scorer: Scorer | None, datasets: list[Dataset], env: Mapping[str, str], reach: Reach
) -> Reward:
    if scorer is None:
        manager, judge = _own_manager(draft), draft[f"{JUDGE}.enable"] and draft[f"{JUDGE}.model_path"]
        return Reward(f"the reward model {judge}" if judge else f"by verl, through {manager or 'its sandbox'}")
    surveys = [found for dataset in datasets for found in dataset.surveys.values()]
    scorer = replace(scorer, plain_sources=sorted({name for found in surveys for name in found.plain_sources}))
    is_guarded = draft["scoring.processes"] > 0 or list(scorer.weights) != ["custom"]
    rehearsal = rehearse_scorer(draft, scorer, datasets, env, reach, is_guarded)
    description = _describe(scorer, sorted({name for found in surveys for name in found.samples}))
    if not is_guarded:
        return Reward(f"{description}, in verl's own threads")
    results = rehearsal.results()
    if (lowest := min((result["score"] for result in results), default=0.0)) < 0:
        draft.derive("scoring.failed_score", lowest, "The lowest score of the rehearsal, so that failing does not pay.")
    blanks = {key: "" if isinstance(value, str) else 0.0 for result in results for key, value in result.items()}
    failed = (blanks or {"acc": 0.0}) | {"score": draft["scoring.failed_score"] or 0.0}
    is_colocated = draft[f"{JUDGE}.enable"] and not draft[f"{JUDGE}.enable_resource_pool"]
    processes = max(draft["scoring.processes"], 1)
    return Reward(
        description, Guard(scorer, draft["scoring.timeout_s"], processes, rehearsal.is_async, failed, is_colocated)
    )


def _own_manager(draft: Draft) -> str | None:
    """A reward manager of the user's may call the function in any way, or not at all."""
    name = draft[key := "reward.reward_manager.name"]
    is_verls = (
        draft["reward.reward_manager.source"] == "register" and name in read_conf("values.yaml")["registries"][key]
    )
    return None if is_verls else name


def _given_weights(draft: Draft) -> dict[str, float]:
    given = draft[KEY] or {}
    names = [given] if isinstance(given, str | int | float) else list(given)
    weights = {}
    for name in names:
        weight = given[name] if OmegaConf.is_dict(given) else 1.0
        meant = name if name in NAMES else nearest(str(name).lower(), NAMES) or "math"
        is_number = type(weight) in (int, float) and math.isfinite(weight)
        weights[meant] = float(weight) if is_number else 1.0
        if meant != name or not is_number:
            fault = (
                f"There is no scorer '{name}', only {', '.join(NAMES)}." if is_number else f"'{weight}' is no weight."
            )
            in_sum = {f"{KEY}.{name}": Unset} | {f"{KEY}.{meant}": weights[meant]}
            in_list = [meant if other == name else other for other in draft[KEY]] if OmegaConf.is_list(given) else meant
            draft.reject(fault, KEY, mend=in_sum if OmegaConf.is_dict(given) else {KEY: in_list})
    return weights


def _is_usable_pattern(draft: Draft, name: str) -> bool:
    try:
        re.compile(draft[key := f"scoring.{name}"])
    except (re.error, TypeError) as cause:
        fault = f"is no regular expression: {cause}" if draft[key] else "is not given"
        draft.problems.append(error(f"The {name} {fault}.", key, fix=f"'{key}=REGEX'"))
        return False
    return True


def _describe(scorer: Scorer, sources: list[str]) -> str:
    def part(name: str) -> str:
        if name != "by_source":
            return f"{scorer.name} of {scorer.path}" if name == "custom" else name
        plain = [source for source in scorer.plain_sources if source != gsm8k.SOURCE]
        others = [source for source in sources if source not in plain]
        by_verl = f"verl's scorer for {', '.join(others[:5]) or 'each data_source'}"
        maths = "math (the maths-answer scorer, as the rows are plain and no reward is named)"
        return "; ".join([maths] * bool(plain) + [by_verl] * bool(others or not plain))

    return " + ".join(
        part(name) if weight == 1 else f"{weight:g} x {part(name)}" for name, weight in scorer.weights.items()
    )
