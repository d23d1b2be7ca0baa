"""How verl is to call a job's scorer, and what a failed call scores."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from amdllm.core.planning.draft import REWARD_MODEL, Draft
from amdllm.core.planning.paths import ENVIRONMENT
from amdllm.core.planning.resources import Reach
from amdllm.core.problems import error
from amdllm.core.user_code import UserCode
from amdllm.data import gsm8k
from amdllm.data.plan import DatasetPlan
from amdllm.data.rows import PLAIN_SOURCE
from amdllm.models.chat import CLOSE_THINKING, Chat
from amdllm.models.tokenizer import BrokenTokenizerError
from amdllm.rewards.dry_run import MANAGER, PATH, PROCESSES, added_by_verl, dry_run_scorer
from amdllm.rewards.guard import Guard
from amdllm.rewards.plan import own_manager
from amdllm.rewards.scorer import BY_ENVIRONMENT, BY_MODEL, BY_PREFIX, Result, Scorer

FILTER = "algorithm.filter_groups"


@dataclass(frozen=True)
class Reward:
    description: str
    guard: Guard | None = None  # Without one, verl calls the scorer itself.


def plan_reward(
    draft: Draft, scorer: Scorer | None, datasets: list[DatasetPlan], chat: Chat | None, code: UserCode | None,
    env: Mapping[str, str], reach: Reach,
) -> Reward:  # fmt: skip
    if scorer is None:
        manager, reward_model = (
            own_manager(draft),
            draft[f"{REWARD_MODEL}.enable"] and draft[f"{REWARD_MODEL}.model_path"],
        )
        return Reward(
            f"the reward model {reward_model}" if reward_model else f"by verl, through {manager or 'its sandbox'}"
        )
    surveys = [found for dataset in datasets for found in dataset.surveys.values()]
    scorer = replace(scorer, plain_sources=sorted({name for found in surveys for name in found.plain_sources}))
    if chat:
        scorer = _adapted_to_template(draft, scorer, chat)
    if code and surveys and code.has_word("completions"):
        scorer = scorer.for_data(surveys[0].has_text_prompts, surveys[0].has_numeric_truths)
        if surveys[0].has_text_prompts:  # Recorded for `evaluate`, which reads the converted rows.
            draft.derive("scoring.trl_format", "text", "The data's prompts are text, not messages.")
        if surveys[0].has_numeric_truths:
            draft.derive("scoring.trl_numbers", True, "The data's ground truths are numbers, not text.")
    if judge := scorer.judge:
        share = max(judge.concurrency // draft["reward.num_workers"], 1)
        scorer = replace(scorer, judge=judge.model_copy(update={"concurrency": share}))
    if code:
        _check_overwritten_fields(draft, datasets, code)
    dry_run = dry_run_scorer(draft, scorer, datasets, env, reach)
    _check_filter(draft, dry_run.results)
    description = _describe(draft, scorer, sorted({name for found in surveys for name in found.samples}))
    if not draft[PROCESSES]:
        return Reward(f"{description}, in verl's own threads")
    guard = Guard(
        replace(scorer, copy=Path(draft["run.dir"], code.folder)) if code else scorer,
        draft["scoring.timeout_s"],
        draft[PROCESSES],
        _failed_result(draft, dry_run.results),
        is_async=dry_run.is_async and draft[MANAGER] != "remote",  # That one takes no coroutine function.
    )
    return Reward(description, guard)


def _adapted_to_template(draft: Draft, scorer: Scorer, chat: Chat) -> Scorer:
    """verl decodes a response without special tokens, so a scorer cannot see thinking tags that are special tokens."""
    wants_tags = "format" in scorer.weights and CLOSE_THINKING in str(scorer.format)
    with suppress(BrokenTokenizerError):  # The survey of the data has reported it.
        if (wants_tags or chat.opens_thinking) and CLOSE_THINKING in chat.tokenizer.special_tokens:
            if wants_tags:
                message = f"{CLOSE_THINKING} is a special token of this model, which verl removes from responses."
                draft.problems.append(error(message, "scoring.format", fix="write a scoring.format without the tags"))
            return scorer
    return replace(scorer, opens_thinking=chat.opens_thinking)


def _check_overwritten_fields(draft: Draft, datasets: list[DatasetPlan], code: UserCode) -> None:
    surveys = (found for dataset in datasets for found in dataset.surveys.values())
    places = {
        name: row.place
        for found in surveys
        for rows in found.samples.values()
        for row in rows
        for name in row.extra_info
    }
    for name in added_by_verl(draft):
        if name in places and code.mentions(name):
            message = f"{places[name]} has '{name}', and verl overwrites that before the reward reads it."
            draft.problems.append(error(message, PATH, fix="rename it, in the rows and in the reward"))


def _filtered_part(draft: Draft) -> str | None:
    """The key of the scorer's result by which groups are filtered. verl 0.9.1's default, `reward`, is not one."""
    metric = draft[key := f"{FILTER}.metric"]
    return metric if draft[f"{FILTER}.enable"] and metric != draft.job.stock[key] else None


def _check_filter(draft: Draft, results: list[Result]) -> None:
    metric, key = _filtered_part(draft), f"{FILTER}.metric"
    if metric and any(metric not in result for result in results):
        message = f"Groups are filtered by '{metric}', which the reward does not return for every response."
        draft.reject(message, key, suggest={key: "score"})


def _failed_result(draft: Draft, results: list[Result]) -> Result:
    """The result of a failed call: every key that verl may filter or train by, at its worst value in the dry run."""
    failed: Result = {metric: 0.0} if (metric := _filtered_part(draft)) else {}
    for result in results:
        for key, value in result.items():
            if isinstance(value, int | float):
                failed[key] = min(failed.get(key, 0.0), value)
    given = draft["scoring.failed_score"]
    return failed | {"score": failed.get("score", 0.0) if given is None else given}


def _describe(draft: Draft, scorer: Scorer, sources: list[str]) -> str:
    described = {"custom": f"{scorer.name} of {scorer.path}", "by_source": _describe_by_source(scorer, sources)}
    described[BY_MODEL] = f"the reward model {draft[f'{REWARD_MODEL}.model_path']}"
    described["judge"] = f"the judge {draft['judge.model']}"
    described[BY_ENVIRONMENT] = f"the environment's, from {draft[ENVIRONMENT]}"
    factors = {name: "" if weight == 1 else f"{weight:g} x " for name, weight in scorer.weights.items()}
    return " + ".join(factor + described.get(name, name) for name, factor in factors.items())


def _describe_by_source(scorer: Scorer, sources: list[str]) -> str:
    own = [source for source in sources if source.partition("/")[0] in BY_PREFIX]
    plain = [source for source in scorer.plain_sources if source not in (gsm8k.SOURCE, *own)]
    others = [source for source in sources if source not in (*plain, *own)]
    parts = [f"the scorer of {', '.join(own[:5])}"] * bool(own)
    if plain:
        unless = "" if plain == [PLAIN_SOURCE] else ", unless verl has one for their data_source"
        parts.append(f"math (the maths scorer, as the rows are plain and no reward is named{unless})")
    if others or not parts:
        parts.append(f"verl's scorer for {', '.join(others[:5]) or 'each data_source'}")
    return "; ".join(parts)
