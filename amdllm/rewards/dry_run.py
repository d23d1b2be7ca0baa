"""The reward dry run: score made-up responses to real rows before any model loads, and report what goes wrong."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from amdllm.core.cache import cached_on_disk, stamp
from amdllm.core.child import QUIET
from amdllm.core.planning.draft import REWARD_MODEL, Draft
from amdllm.core.planning.resources import Reach
from amdllm.core.problems import Problem, error, warning
from amdllm.core.secrets import JUDGE_API_KEY
from amdllm.data import gsm8k
from amdllm.data.plan import DatasetPlan
from amdllm.data.records import RewardInput
from amdllm.models.chat import CLOSE_THINKING, OPEN_THINKING
from amdllm.rewards.pool import LoadError, ScorerPool, ScoringError
from amdllm.rewards.scorer import (
    BY_ENVIRONMENT,
    BY_MODEL,
    EPISODE,
    MODEL_SCORE,
    NEED_GROUND_TRUTH,
    OUR_MODULES,
    SCORERS,
    Result,
    Scorer,
)
from amdllm.rewards.text import accepted
from amdllm.rewards.worker import Task, overdue

# The ways in which scorers commonly want the final answer written.
RIGHT_RESPONSES = (
    "{}", "#### {}", "The answer is \\boxed{{{}}}.", "Answer: {}", "<think>So.</think>\n<answer>{}</answer>",
    "<think>So.</think>\n<answer>\\boxed{{{}}}</answer>",
)  # fmt: skip
WRONG_RESPONSES = ("", "I do not know.", "#### 987654321\nAnswer: \\boxed{987654321}")
KEY, CUSTOM = "scoring.scorer", "reward.custom_reward_function"
PATH, MANAGER, PROCESSES = f"{CUSTOM}.path", "reward.reward_manager.name", "scoring.processes"
FIX_FUNCTION = "fix the function; scoring.rehearse=false if it works only during a run"
MAX_FULLY_SAMPLED = 8


@dataclass(frozen=True)
class ScoringAttempt:
    sample: RewardInput
    response: str
    outcome: Result | str  # A string is the cause of a failure.


@dataclass(frozen=True)
class DryRun:
    load_failure: str | None = None
    is_async: bool = False
    attempts: list[ScoringAttempt] = field(default_factory=list)

    @property
    def failures(self) -> list[ScoringAttempt]:
        return [attempt for attempt in self.attempts if isinstance(attempt.outcome, str)]

    @property
    def results(self) -> list[Result]:
        return [attempt.outcome for attempt in self.attempts if not isinstance(attempt.outcome, str)]

    def by_source(self) -> dict[str, "DryRun"]:
        parts: dict[str, DryRun] = {}
        for attempt in self.attempts:
            parts.setdefault(attempt.sample.data_source, DryRun()).attempts.append(attempt)
        return parts


def dry_run_scorer(
    draft: Draft, scorer: Scorer, datasets: list[DatasetPlan], env: Mapping[str, str], reach: Reach
) -> DryRun:
    if scorer.file and not scorer.file.is_file():
        report = warning if reach.on_cluster else error  # Its nodes may have what this machine lacks.
        draft.problems.append(report(f"{scorer.file} does not exist here.", PATH, fix=f"{PATH}=FILE.py"))
        return DryRun()
    if not draft["scoring.rehearse"]:
        return DryRun()
    calls_servers = draft[f"{REWARD_MODEL}.enable"] and not scorer.asks_model  # The servers are not up yet.
    samples = [] if calls_servers else _samples(draft, datasets, stand_ins_for(scorer))[: 1 if scorer.judge else None]
    task = Task(scorer, draft["scoring.timeout_s"], {}, like_verl=not draft[PROCESSES])
    dry_run = _cached_dry_run(task, samples, env, reach)
    if dry_run.load_failure:
        draft.problems.append(_load_problem(scorer, dry_run.load_failure, reach))
    for source, part in dry_run.by_source().items():
        if part.failures:
            draft.problems.append(_failure_problem(scorer, source, part, draft["scoring.max_failed_share"]))
        elif len({result["score"] for result in part.results}) == 1 and should_vary(scorer, source):
            draft.problems.append(_constant_score_problem(task, source, part))
    if scorer.opens_thinking and scorer.path and not scorer.path.startswith(OUR_MODULES) and not dry_run.failures:
        unopened = replace(task, scorer=replace(scorer, opens_thinking=False))
        _check_opening_tag(draft, dry_run, _cached_dry_run(unopened, samples[:1], env, reach))
    return dry_run


def dry_run_task(task: Task, samples: Sequence[RewardInput], env: Mapping[str, str]) -> DryRun:
    """Score right and wrong responses to each sample in a worker process."""
    with ScorerPool(task, max_processes=1, env=env, **QUIET) as pool:
        try:
            return DryRun(is_async=pool.load(), attempts=list(_attempts(pool, samples, task)))
        except LoadError as cause:
            return DryRun(load_failure=str(cause))


def stand_ins_for(scorer: Scorer) -> dict[str, Any]:
    """The keys of `extra_info` that a reward model or an environment fills in during a run."""
    inputs = {BY_MODEL: (MODEL_SCORE, 0.0), BY_ENVIRONMENT: (EPISODE, {"score": 0.0})}
    return dict(pair for name, pair in inputs.items() if name in scorer.weights)


def added_by_verl(draft: Draft) -> dict[str, Any]:
    """The keys that verl's reward manager adds to `extra_info` for a single-turn response."""
    steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 0)
    from_agent_loop: dict[str, Any] = {"turn_scores": [], "tool_rewards": [], **steps}
    match draft[MANAGER]:
        case "dapo":
            return {}
        case "gdpo":
            return {"experiment_name": draft["trainer.experiment_name"]}
        case "rate_limited":
            return from_agent_loop
        case _:
            return from_agent_loop | {"num_turns": 2, "rollout_reward_scores": {}}


def _attempts(pool: ScorerPool, samples: Sequence[RewardInput], task: Task) -> Iterator[ScoringAttempt]:
    for sample in samples:
        truth = next(iter(accepted(sample.ground_truth)), "")
        responses = [*(form.format(truth) for form in RIGHT_RESPONSES), *WRONG_RESPONSES]
        for response in map(_without_opening_tag, responses) if task.scorer.opens_thinking else responses:
            try:
                yield ScoringAttempt(sample, response, pool.score(sample.call_with(response)))
            except ScoringError as cause:
                yield ScoringAttempt(sample, response, str(cause))
                if str(cause) == overdue(task.timeout_s) or task.scorer.judge:  # Each further trial would be as slow.
                    return


def _without_opening_tag(response: str) -> str:
    """Rewrite a response as a model would write it after a prompt that ends in <think>."""
    if response.startswith(OPEN_THINKING) or not response:
        return response.removeprefix(OPEN_THINKING)
    return f"So.\n{CLOSE_THINKING}\n\n{response}"


def _check_opening_tag(draft: Draft, without: DryRun, with_tag: DryRun) -> None:
    """Refuse a user's function that pays for a <think> which is in the prompt, and so never in a response."""
    best = [max((result["score"] for result in dry_run.results), default=-math.inf) for dry_run in (without, with_tag)]
    if best[1] > best[0]:
        message = (
            f"The chat template ends the prompt with {OPEN_THINKING}, so no response has that tag. The reward pays "
            f"{best[1]:g} with it, and at most {best[0]:g} without."
        )
        fix = f"begin the function with solution_str = '{OPEN_THINKING}' + solution_str"
        draft.problems.append(error(message, PATH, "model", fix=fix))


def should_vary(scorer: Scorer, source: str) -> bool:
    """Whether the dry run's right and wrong responses should score differently."""
    if source.startswith("verifiers/"):
        return False
    kinds = (SCORERS[name] for name, weight in scorer.weights.items() if weight)
    return any(kind.tells_correctness and kind.rewards_ground_truth for kind in kinds)


def _samples(draft: Draft, datasets: list[DatasetPlan], added: dict[str, Any]) -> list[RewardInput]:
    """A few rows of each data_source in each split, or one of each if there are many."""
    groups = [group for dataset in datasets for found in dataset.surveys.values() for group in found.samples.values()]
    samples = [sample for group in groups for sample in (group if len(groups) <= MAX_FULLY_SAMPLED else group[:1])]
    added = added | added_by_verl(draft)
    return [replace(sample, extra_info=sample.extra_info | added) for sample in samples]


def _cached_dry_run(task: Task, samples: list[RewardInput], env: Mapping[str, str], reach: Reach) -> DryRun:
    """Cache successful dry runs. A real run retries the user's function, as only the files beside it are watched."""
    run, path, file = partial(dry_run_task, task, samples, env), task.scorer.path, task.scorer.file
    is_users = path and not path.startswith(OUR_MODULES)
    if task.scorer.waits or (is_users and (reach.must or not file)):
        return run()
    stamps = [stamp(beside) for beside in sorted(file.parent.glob("*.py"))] if file else []
    return cached_on_disk((task, samples, env, stamps), run, lambda found: not (found.load_failure or found.failures))


def _load_problem(scorer: Scorer, cause: str, reach: Reach) -> Problem:
    if cause.startswith(prefix := "NoIsolationError: "):
        fault, _, choices = cause.removeprefix(prefix).partition("). ")
        return (error if reach.has_every_file else warning)(
            f"The scorer `code` cannot start: {fault}).", KEY, fix=choices
        )
    fix = FIX_FUNCTION if scorer.path else "install what it imports, or amdllm with its [train] extra"
    return error(f"The reward cannot be loaded: {cause}.", _key(scorer), fix=fix)


def _failure_problem(scorer: Scorer, source: str, dry_run: DryRun, max_failed_share: float) -> Problem:
    first, tried = dry_run.failures[0], len(dry_run.attempts)
    if "verl has no scorer" in str(first.outcome):
        message = f"verl has no scorer for the data_source '{source}' ({first.sample.place})."
        return error(message, KEY, fix=f"{KEY}={'gsm8k' if 'gsm8k' in source.lower() else 'math'}")
    message = (
        f"The reward failed on {len(dry_run.failures)} of {tried} trial responses. "
        f"For {first.response!r:.80} to {first.sample.place}: {first.outcome}."
    )
    non_empty = [attempt for attempt in dry_run.failures if attempt.response]  # Real responses are seldom empty.
    report = error if len(non_empty) > max_failed_share * tried else warning
    if scorer.path:
        return report(message, PATH, fix=FIX_FUNCTION)
    if scorer.judge:
        return report(message, "judge", fix=f"check judge.url, judge.model and the variable {JUDGE_API_KEY}")
    if not scorer.weights.keys() & set(NEED_GROUND_TRUTH):
        return report(message, KEY, fix="correct the row, or name another scorer")
    return report(message, KEY, fix=f"{KEY}={'exact' if 'math' in scorer.weights else 'math'}")


def _constant_score_problem(task: Task, source: str, dry_run: DryRun) -> Problem:
    sample, key = dry_run.attempts[0].sample, _key(task.scorer)
    message = (
        f"Right and wrong responses to the rows of '{source}' all scored {dry_run.results[0]['score']:g}, which would "
        f"teach nothing. The ground truth of {sample.place} is {sample.ground_truth!r:.80}."
    )
    if list(task.scorer.weights) == ["by_source"] and source == gsm8k.SOURCE:
        return error(message, key, fix=f"{KEY}=math")
    if task.like_verl:
        return warning(message, key, PROCESSES, fix=f"leave out {PROCESSES}=0 if the function sets an alarm signal")
    return warning(message, key, fix="none, if the scorer wants a format that was not tried")


def _key(scorer: Scorer) -> str:
    return PATH if scorer.path else KEY
