"""The scorer of an evaluation, and which of its results count as correct."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from amdllm.core.planning.environment import ENV_KEY
from amdllm.core.planning.paths import REWARD
from amdllm.core.problems import Problem, refusal, warning
from amdllm.core.secrets import REDACTED, REFERENCE, register, revealed
from amdllm.evaluation.examples import EvaluationData
from amdllm.evaluation.models import Run, setting
from amdllm.models.chat import OPEN_THINKING
from amdllm.rewards.config import Scoring
from amdllm.rewards.dry_run import DryRun, added_by_verl, dry_run_task, should_vary, stand_ins_for
from amdllm.rewards.flags import GIVE_SCORER, default_timeout_s, scorer_from_flags
from amdllm.rewards.plan import choose_scorer
from amdllm.rewards.scorer import BY_ENVIRONMENT, BY_MODEL, SCORERS, Result, Scorer
from amdllm.rewards.worker import Task

ROUNDING = 1e-9  # Weights of 0.7, 0.2 and 0.1 add up to less than 1.
MAX_DRY_RUN_SOURCES = 100


@dataclass(frozen=True)
class ScoringPlan:
    task: Task
    env: dict[str, str]
    processes: int
    max_failed_share: float
    extra_info: dict[str, Any]  # What verl would add to each row's `extra_info`.
    key: str | None  # The part of the scorer's result that decides. None means `acc`, or without one `score`.
    threshold: float

    def metric(self, result: Result) -> float | None:
        """The number in a result that is compared with the threshold."""
        value = result.get(self.key or ("acc" if "acc" in result else "score"))
        return float(value) if isinstance(value, int | float) else None

    def for_prompts(self, ending: str) -> "ScoringPlan":
        """This plan for a model whose prompts end in this text, which may open its reasoning."""
        scorer = replace(self.task.scorer, opens_thinking=ending.rstrip().endswith(OPEN_THINKING))
        return replace(self, task=replace(self.task, scorer=scorer))

    def is_correct(self, metric: float) -> bool:
        return metric >= self.threshold - ROUNDING

    @property
    def description(self) -> str:
        scorer = self.task.scorer
        names = {"custom": f"{scorer.name} of {scorer.path}", "by_source": "verl's for each data_source, or else math"}
        factors = {name: "" if weight == 1 else f"{weight:g} x " for name, weight in scorer.weights.items()}
        return " + ".join(factor + names.get(name, name) for name, factor in factors.items())


def select_scorer(flags: Namespace, run: Run | None, problems: list[Problem]) -> Scorer:
    """The scorer that the flags name, or else the run's reward without its reward model."""
    if named := scorer_from_flags(flags):
        return named
    if flags.environment:
        return Scorer({BY_ENVIRONMENT: 1.0})
    if run is None or run.kind != "train":
        return Scorer({"by_source": 1.0})
    if not (scorer := choose_scorer(run.config)):
        raise refusal(f"{run.name} was scored by a manager or a sandbox that only verl can call.", fix=GIVE_SCORER)
    if REDACTED in repr(scorer.kwargs):
        message = f"The reward of {run.name} takes a secret, which the run folder does not keep."
        raise refusal(message, fix="--scorer FILE.py with a function that reads it from the environment")
    names = REFERENCE.findall(repr(scorer.kwargs))
    if missing := [name for name in names if name not in os.environ]:
        raise refusal(f"The reward of {run.name} takes a secret from {missing[0]}.", fix=f"export {missing[0]}")
    register({name: os.environ[name] for name in names})
    if saved := run.saved_code(REWARD):
        scorer = replace(scorer, path=saved[0], copy=saved[1])
        if scorer.file and scorer.file.exists() and scorer.with_saved_code() != scorer:
            message = f"{scorer.path} has changed since {run.name} was trained, so the run's copy is used."
            problems.append(warning(message, fix=f"none, or --scorer {scorer.path}:{scorer.name}"))
        scorer = scorer.with_saved_code()
    rules = {name: weight for name, weight in scorer.weights.items() if name != BY_MODEL}
    if not any(SCORERS[name].tells_correctness for name in rules):
        message = f"The reward of {run.name} does not tell right from wrong, so the ground truth decides."
        problems.append(warning(message, fix=f"none, or {GIVE_SCORER}"))
        return Scorer({"by_source": 1.0})
    return replace(scorer, weights=rules if any(rules.values()) else dict.fromkeys(rules, 1.0))


def plan_scoring(flags: Namespace, run: Run | None, scorer: Scorer, data: EvaluationData) -> ScoringPlan:
    defaults = Scoring()
    scorer = scorer.for_data(
        data.has_text_prompts or setting(run, "scoring.trl_format") == "text",
        data.has_numeric_truths or bool(setting(run, "scoring.trl_numbers")),
    )
    timeout_s = setting(run, "scoring.timeout_s", defaults.timeout_s)
    task = Task(
        replace(scorer, plain_sources=sorted(data.plain_sources)),
        flags.timeout or (default_timeout_s(scorer) if timeout_s == defaults.timeout_s else timeout_s),
        constants={},
    )
    return ScoringPlan(
        task,
        worker_env_of(run),
        setting(run, "scoring.processes") or defaults.processes,
        setting(run, "scoring.max_failed_share", defaults.max_failed_share),
        added_by_verl(run.config) if run and run.kind == "train" else {},
        flags.correct,
        1.0 if flags.threshold is None else flags.threshold,
    )


def worker_env_of(run: Run | None) -> dict[str, str]:
    """The environment variables that the run's config gave its workers. A secret is kept only if the shell has it."""
    given = {name: value for name, value in setting(run, ENV_KEY, {}).items() if value is not None}
    texts = {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in given.items()}
    available = {name: text for name, text in texts.items() if set(REFERENCE.findall(text)) <= os.environ.keys()}
    return revealed({name: text for name, text in available.items() if REDACTED not in text})


def dry_run_scorer(scoring: ScoringPlan, data: EvaluationData) -> Iterator[Problem]:
    """Try the scorer on right and wrong responses to one example of each data source, before any model is loaded."""
    if (file := scoring.task.scorer.file) and not file.is_file():
        raise refusal(f"The scorer {file} does not exist.", fix=GIVE_SCORER)
    firsts = {example.reward_input.data_source: example.reward_input for example in reversed(data.examples)}
    added = scoring.extra_info | stand_ins_for(scoring.task.scorer)
    samples = [replace(sample, extra_info=sample.extra_info | added) for sample in firsts.values()]
    dry_run = dry_run_task(scoring.task, samples[:MAX_DRY_RUN_SOURCES], scoring.env)
    if dry_run.load_failure:
        raise refusal(f"The scorer cannot be loaded: {dry_run.load_failure}.", fix=f"repair it, or {GIVE_SCORER}")
    for part in dry_run.by_source().values():
        yield from _check_dry_run(scoring, part)


def _check_dry_run(scoring: ScoringPlan, part: DryRun) -> Iterator[Problem]:
    place, source = part.attempts[0].sample.place, part.attempts[0].sample.data_source
    if not part.results:
        raise refusal(f"The scorer fails on {place}: {part.failures[0].outcome}.", fix=f"repair it, or {GIVE_SCORER}")
    metrics: Sequence[float] = [metric for metric in map(scoring.metric, part.results) if metric is not None]
    if BY_ENVIRONMENT in scoring.task.scorer.weights:  # Only a real episode shows what it returns.
        return
    if not metrics:
        numbers = [key for key, value in part.results[0].items() if isinstance(value, int | float)]
        message = f"For {place} the scorer returns no number as '{scoring.key or 'acc'}'."
        raise refusal(message, fix=f"--correct {'|'.join(numbers)}")
    if len(verdicts := set(map(scoring.is_correct, metrics))) == 1 and should_vary(scoring.task.scorer, source):
        counted = "correct" if verdicts.pop() else "wrong"
        message = f"Right and wrong trial responses to {place} all count as {counted}. The best got {max(metrics):g}."
        yield warning(message, fix="none if the scorer wants a format that was not tried, or --threshold X")
