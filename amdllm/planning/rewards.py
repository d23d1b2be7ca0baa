"""How verl is to call a job's scorer, and what a failed call scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from amdllm.data import gsm8k
from amdllm.data.rows import PLAIN_SOURCE
from amdllm.planning.datasets import Dataset
from amdllm.planning.draft import JUDGE, Draft
from amdllm.planning.rehearsal import MANAGER, PROCESSES, rehearse_scorer
from amdllm.planning.scorers import own_manager
from amdllm.planning.site import Reach
from amdllm.rewards.guard import Guard
from amdllm.rewards.scorer import BY_MODEL, Result, Scorer

FILTER = "algorithm.filter_groups"


@dataclass(frozen=True)
class Reward:
    description: str
    guard: Guard | None = None  # Without one, verl calls the scorer itself.


def plan_reward(
    draft: Draft, scorer: Scorer | None, datasets: list[Dataset], env: Mapping[str, str], reach: Reach
) -> Reward:
    if scorer is None:
        manager, judge = own_manager(draft), draft[f"{JUDGE}.enable"] and draft[f"{JUDGE}.model_path"]
        return Reward(f"the reward model {judge}" if judge else f"by verl, through {manager or 'its sandbox'}")
    surveys = [found for dataset in datasets for found in dataset.surveys.values()]
    scorer = replace(scorer, plain_sources=sorted({name for found in surveys for name in found.plain_sources}))
    rehearsal = rehearse_scorer(draft, scorer, datasets, env, reach)
    _check_filter(draft, rehearsal.results)
    description = _describe(draft, scorer, sorted({name for found in surveys for name in found.samples}))
    if not draft[PROCESSES]:
        return Reward(f"{description}, in verl's own threads")
    guard = Guard(
        scorer,
        draft["scoring.timeout_s"],
        draft[PROCESSES],
        _failed_result(draft, rehearsal.results),
        is_async=rehearsal.is_async and draft[MANAGER] != "remote",  # That one takes no coroutine function.
    )
    return Reward(description, guard)


def _filtered_part(draft: Draft) -> str | None:
    """verl 0.9.1 has a default metric, `reward`, which is no part of the function's result but the final reward."""
    metric = draft[key := f"{FILTER}.metric"]
    return metric if draft[f"{FILTER}.enable"] and metric != draft.job.stock[key] else None


def _check_filter(draft: Draft, results: list[Result]) -> None:
    metric, key = _filtered_part(draft), f"{FILTER}.metric"
    if metric and any(metric not in result for result in results):
        message = f"Groups are filtered by '{metric}', which the reward does not return for every answer."
        draft.reject(message, key, mend={key: "score"})


def _failed_result(draft: Draft, results: list[Result]) -> Result:
    """With every key that verl may filter or train by, each at its worst, so that failing does not pay."""
    failed: Result = {metric: 0.0} if (metric := _filtered_part(draft)) else {}
    for result in results:
        for key, value in result.items():
            if isinstance(value, int | float):
                failed[key] = min(failed.get(key, 0.0), value)
    if (lowest := failed.get("score", 0.0)) < 0:
        draft.derive("scoring.failed_score", lowest, "The lowest score of the rehearsal, so that failing does not pay.")
    return failed | {"score": draft["scoring.failed_score"] or 0.0}


def _describe(draft: Draft, scorer: Scorer, sources: list[str]) -> str:
    described = {"custom": f"{scorer.name} of {scorer.path}", "by_source": _describe_by_source(scorer, sources)}
    described[BY_MODEL] = f"the reward model {draft[f'{JUDGE}.model_path']}"
    factors = {name: "" if weight == 1 else f"{weight:g} x " for name, weight in scorer.weights.items()}
    return " + ".join(factor + described.get(name, name) for name, factor in factors.items())


def _describe_by_source(scorer: Scorer, sources: list[str]) -> str:
    plain = [source for source in scorer.plain_sources if source != gsm8k.SOURCE]
    others = [source for source in sources if source not in plain]
    parts = []
    if plain:
        unless = "" if plain == [PLAIN_SOURCE] else ", unless verl has one for their data_source"
        parts.append(f"math (the maths-answer scorer, as the rows are plain and no reward is named{unless})")
    if others or not plain:
        parts.append(f"verl's scorer for {', '.join(others[:5]) or 'each data_source'}")
    return "; ".join(parts)
