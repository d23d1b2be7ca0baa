"""From the flags to a plan of the evaluation. Every refusal comes before any model generates."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from amdllm.core.hardware.node import Node
from amdllm.core.planning.draft import ROLLOUT
from amdllm.core.planning.plan import BasePlan
from amdllm.core.problems import Problem, refusal, refuse_on_error, warning
from amdllm.core.spelling import flag_for
from amdllm.data.images import is_at_url
from amdllm.environments.config import EnvironmentKeys
from amdllm.evaluation.episodes import choose_environment
from amdllm.evaluation.examples import (
    DEFAULT_MAX_TOKENS,
    GIVE_DATA,
    EvaluationData,
    Example,
    Sampling,
    choose_sampling,
    read_data,
    subsample,
)
from amdllm.evaluation.machine import Machine, Planner
from amdllm.evaluation.models import ModelSpec, Run, choose_pairs, setting
from amdllm.evaluation.prompts import Model, prepare_model
from amdllm.evaluation.responses import require_writable
from amdllm.evaluation.scoring import ScoringPlan, dry_run_scorer, plan_scoring, select_scorer

# The keys that should agree between the runs, each with the flag that overrides it.
SHARED_KEYS = {
    "data.val_files": "data",
    "environment.path": "environment",
    "scoring.scorer": "scorer",
    "reward.custom_reward_function.path": "scorer",
    f"{ROLLOUT}.response_length": "max_tokens",
    f"{ROLLOUT}.temperature": "temperature",
}


@dataclass(frozen=True)
class EvaluationPlan(BasePlan):
    models: dict[str, Model]  # By a unique name.
    pairs: list[tuple[str, str | None]]  # The name of each model to show, and that of its base.
    data: EvaluationData
    examples: list[Example]  # Those that remain after --limit and the limits on length.
    sampling: Sampling
    scoring: ScoringPlan
    machine: Machine
    confidence: float
    environment: EnvironmentKeys | None  # With one, each response is a whole episode.
    max_prompt_tokens: int


def plan_evaluation(flags: Namespace, node: Node, scratch: Path) -> EvaluationPlan:
    pairs = choose_pairs(flags)
    runs = [spec.run for pair in pairs for spec in pair if spec and spec.run]
    run = min(runs, key=lambda run: run.kind != "train", default=None)  # The one that gives the defaults.
    problems = list(_check_defaults(flags, run, runs)) if run else []
    planner, sampling = Planner(flags, run, node, os.environ), choose_sampling(flags, run)
    environment = choose_environment(flags, run, problems)
    scorer = select_scorer(flags, run, problems)
    data = read_data(flags, run, scorer)
    if (has_images := any(example.images for example in data.examples)) and environment:
        raise refusal("The data has images, and episodes are played only on text.", fix=GIVE_DATA)
    if flags.out:
        require_writable(flags.out, data.files)
    refuse_on_error(software := planner.software_problems(has_images))
    scoring = plan_scoring(flags, run, scorer, data)
    problems += [*software, *dry_run_scorer(scoring, data)]

    run_limit = 0 if flags.data else max(setting(run, "data.val_max_samples", 0), 0)
    examples, models = subsample(data.examples, flags.limit or run_limit or math.inf), dict[str, Model]()

    def add(spec: ModelSpec) -> str:
        changes = {} if spec.run else planner.changes_to(spec.source)
        return _add_model(models, prepare_model(spec, changes, examples, scratch))

    names = [add(spec) for spec, _ in pairs]
    bases = [add(base) if base else None for _, base in pairs]
    compared = {name: None if base == name else base for name, base in zip(names, bases, strict=True)}
    shown = [(name, base) for name, base in compared.items() if base or name not in compared.values()]
    sampling = _fit_to_context(sampling, flags, run, list(models.values()))
    examples = _drop_overlong(examples, flags, run, list(models.values()), sampling, problems)
    machine = planner.machine(list(models.values()), problems)
    longest = max(model.prompt_tokens(example) for model in models.values() for example in examples)
    has_urls = any(is_at_url(image) for example in examples for image in example.images)
    if environment or has_urls:  # The prompts' lengths are not known yet.
        limit = flags.max_prompt_tokens or setting(run, f"{ROLLOUT}.prompt_length", DEFAULT_MAX_TOKENS)
        limit = max(limit, longest) if has_urls else limit
        longest = min([limit, *(model.positions - sampling.max_tokens for model in models.values() if model.positions)])
    return EvaluationPlan(
        models,
        shown,
        data,
        examples,
        sampling,
        scoring,
        machine,
        flags.confidence,
        environment,
        longest,
        problems=problems,
    )


def _add_model(models: dict[str, Model], model: Model) -> str:
    """Add a model and return its name. One with the same weights and prompts as another is evaluated only once."""
    for name, other in models.items():
        if (other.weights, other.prompts, other.vision) == (model.weights, model.prompts, model.vision):
            return name
    namesakes = sum(other.spec.name == model.spec.name for other in models.values())
    name = f"{model.spec.name} ({namesakes + 1})" if namesakes else model.spec.name
    models[name] = model
    return name


def _check_defaults(flags: Namespace, run: Run, runs: Sequence[Run]) -> Iterator[Problem]:
    """Warn where the defaults from `run` do not match how it, or another run, was trained."""

    def relative(owner: Run, key: str) -> str:  # A path inside the run folder is the same for every run.
        return str(setting(owner, key)).replace(setting(owner, "run.dir"), "")

    for key, flag in SHARED_KEYS.items():
        differing = [other for other in runs if other.kind == run.kind and relative(other, key) != relative(run, key)]
        if differing and getattr(flags, flag) is None:
            message = f"{differing[0].name} had a different {key} from {run.name}, whose value is used for all."
            yield warning(message, fix=f"none, or {flag_for(flag)}")


def _fit_to_context(sampling: Sampling, flags: Namespace, run: Run | None, models: Sequence[Model]) -> Sampling:
    """Cap the default response length at half of the shortest context, so that prompts fit too."""
    if flags.max_tokens or setting(run, f"{ROLLOUT}.response_length"):
        return sampling
    halves = [model.positions // 2 for model in models if model.positions]
    return replace(sampling, max_tokens=min([sampling.max_tokens, *halves]))


def _drop_overlong(
    examples: list[Example],
    flags: Namespace,
    run: Run | None,
    models: Sequence[Model],
    sampling: Sampling,
    problems: list[Problem],
) -> list[Example]:
    """Leave out each example whose prompt is too long for any model, so that all are compared on the same ones."""
    limit = flags.max_prompt_tokens or (None if flags.data else setting(run, f"{ROLLOUT}.prompt_length")) or math.inf
    free = min((model.positions or math.inf) - sampling.max_tokens for model in models)
    lengths = {example.key: max(model.prompt_tokens(example) for model in models) for example in examples}
    kept, longest = [one for one in examples if lengths[one.key] <= min(limit, free)], max(lengths.values())
    if len(kept) == len(examples):
        return kept
    if free < limit:
        bound = f"the {max(free, 0):,} that the context leaves beside a response"
        shorter = sampling.max_tokens + free - longest
        fix = f"--max-tokens {shorter if shorter > 0 else 'FEWER'}"
    else:
        bound, fix = f"{limit:,}", f"--max-prompt-tokens {longest}"
    message = f"{len(examples) - len(kept):,} of {len(examples):,} prompts have more tokens than {bound}"
    if not kept:
        raise refusal(f"{message}.", fix=fix)
    problems.append(warning(f"{message}, and are left out.", fix=fix))
    return kept
