"""The table of scorers, and `Scorer`: a weighted sum of them, as data that another process can load.

To add a scorer, write `compute_score(solution_str, ground_truth, **_)` in a module beside this one, and add a line to
`SCORERS`. It returns a number, or a dictionary with `score`. `scoring.scorer` then accepts its name, also in a sum.
Describe it in docs/data-and-rewards.md.
"""

import asyncio
import inspect
import math
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from amdllm.core.secrets import without_secrets
from amdllm.core.user_code import file_of, unchanged_or_copy
from amdllm.models.chat import OPEN_THINKING
from amdllm.patches.verl_scorers import load_verl_scorer
from amdllm.rewards import gsm8k, text
from amdllm.rewards.config import Judge, Sandbox
from amdllm.rewards.custom import Function, TrlInputs, load_custom

Result = dict[str, Any]  # `score`, and any other values to log.
BY_MODEL, MODEL_SCORE = "reward_model", "reward_model_score"  # A scorer, and its input in `extra_info`.
BY_ENVIRONMENT, EPISODE = "environment", "episode_result"  # The same.
OUR_MODULES = "pkg://amdllm."
MAX_PROGRAMS = 16  # That one process runs at a time.


@dataclass(frozen=True)
class ScorerKind:
    load: Callable[["Scorer"], Function]  # Runs in the process that scores, so slow imports belong in it.
    needs_ground_truth: bool = False
    tells_correctness: bool = True  # False for one that scores form or style, from which no accuracy follows.
    rewards_ground_truth: bool = True  # False if stating the ground truth, as the dry run does, earns nothing.
    waits: bool = False  # On another process or a server. Its calls then run in threads, and get a long deadline.


SCORERS = {
    "gsm8k": ScorerKind(lambda _: gsm8k.compute_score, needs_ground_truth=True),
    "math": ScorerKind(lambda _: _load("maths"), needs_ground_truth=True),
    "exact": ScorerKind(lambda _: text.exact, needs_ground_truth=True),
    "pattern": ScorerKind(lambda scorer: _with_regex(text.by_pattern, scorer.pattern), needs_ground_truth=True),
    "format": ScorerKind(lambda scorer: _with_regex(text.in_format, scorer.format), tells_correctness=False),
    "code": ScorerKind(lambda scorer: _load_code(scorer), rewards_ground_truth=False, waits=True),
    "judge": ScorerKind(lambda scorer: _load_judge(scorer), rewards_ground_truth=False, waits=True),
    "reasoning_gym": ScorerKind(lambda _: _load("reasoning_gym")),
    "verifiers": ScorerKind(lambda _: _load("verifiers"), rewards_ground_truth=False),
    "custom": ScorerKind(lambda scorer: load_custom(str(scorer.path), scorer.name, scorer.kwargs, scorer.trl)),
    "by_source": ScorerKind(
        lambda scorer: partial(_by_source, load_verl_scorer(), set(scorer.plain_sources)), needs_ground_truth=True
    ),
    BY_MODEL: ScorerKind(lambda _: _by_model, tells_correctness=False),
    BY_ENVIRONMENT: ScorerKind(lambda _: _by_environment, rewards_ground_truth=False),
}
BY_PREFIX = {"reasoning-gym": "reasoning_gym", "verifiers": "verifiers"}  # Sources that bring their own scorers.
NAMES = tuple(SCORERS)
NEED_GROUND_TRUTH = tuple(name for name, kind in SCORERS.items() if kind.needs_ground_truth)


@dataclass(frozen=True)
class Scorer:
    weights: dict[str, float]  # By the names in `SCORERS`.
    pattern: str | None = None
    format: str | None = None
    path: str | None = None  # With the next two, verl's keys for the user's own function.
    name: str = "compute_score"
    kwargs: dict[str, Any] = field(default_factory=dict)
    plain_sources: list[str] = field(default_factory=list)  # `by_source` may give these to the maths scorer.
    copy: Path | None = None  # The run's copy of the user's code.
    opens_thinking: bool = False  # The prompt ends in <think>, so the response lacks that tag.
    trl: TrlInputs = field(default_factory=TrlInputs)
    judge: Judge | None = None
    sandbox: Sandbox | None = None
    sandbox_url: str | None = None
    timeout_s: float = math.inf  # Of one call, once it is loaded.

    @property
    def file(self) -> Path | None:
        return file_of(self.path) if self.path else None

    @property
    def asks_model(self) -> bool:
        return BY_MODEL in self.weights

    @property
    def waits(self) -> bool:
        return any(SCORERS[name].waits for name in self.weights)

    @property
    def max_calls(self) -> int | None:
        """The most calls that may be in flight. The others queue before their deadline starts."""
        programs = MAX_PROGRAMS if self.sandbox_url else min(MAX_PROGRAMS, len(os.sched_getaffinity(0)))
        return min([programs] * bool(self.sandbox) + ([self.judge.concurrency] if self.judge else []), default=None)

    def for_data(self, has_text_prompts: bool, has_numeric_truths: bool) -> "Scorer":
        """This scorer with the data's own form, wherever the user has not chosen one."""
        numbers = has_numeric_truths if self.trl.numbers is None else self.trl.numbers
        form = self.trl.format or ("text" if has_text_prompts else "messages")
        return replace(self, trl=replace(self.trl, format=form, numbers=numbers))

    def with_saved_code(self) -> "Scorer":
        """This scorer with the run's copy of the user's file, if the original has been edited or removed."""
        return replace(self, path=str(unchanged_or_copy(self.file, self.copy))) if self.file and self.copy else self

    def load(self, timeout_s: float = math.inf) -> Function:
        """Load a function in verl's signature that also takes `prompt`, and returns a `Result`. It may be async."""
        names = sorted(self.weights, key=lambda name: name != BY_MODEL)  # The user's function may read its score.
        parts = {name: SCORERS[name].load(replace(self, timeout_s=timeout_s)) for name in names}
        if self.opens_thinking:
            is_ours = str(self.path).startswith(OUR_MODULES)
            parts |= {
                name: partial(_with_opening_tag, part) for name, part in parts.items() if name != "custom" or is_ours
            }

        def score(**call: Any) -> Result:
            return self._combine({name: part(**call) for name, part in parts.items()})

        threads = ThreadPoolExecutor(self.max_calls)

        async def score_async(**call: Any) -> Result:
            results = {}
            for name, part in parts.items():
                result = asyncio.wrap_future(threads.submit(part, **call)) if SCORERS[name].waits else part(**call)
                results[name] = await result if inspect.isawaitable(result) else result
            return self._combine(results)

        return score_async if self.waits or inspect.iscoroutinefunction(parts.get("custom")) else score

    def _combine(self, returned: Mapping[str, Any]) -> Result:
        results = {name: as_result(value) for name, value in returned.items()}
        scores = {name: result["score"] for name, result in results.items()}
        logged = {key: value for result in reversed(results.values()) for key, value in result.items()}
        if len(results) > 1:
            logged.pop("acc", None)
            logged |= {f"{name}_score": score for name, score in scores.items()} | _accuracy(results)
        return logged | {"score": sum(self.weights[name] * score for name, score in scores.items())}


def as_result(returned: Any) -> Result:
    """Validate what a reward function returned. A bare number is also the accuracy, as in verl."""
    if isinstance(returned, Mapping) and "score" not in returned:
        raise ValueError(f"it returned a dictionary with no 'score', only {list(returned)}")
    score = returned["score"] if isinstance(returned, Mapping) else returned
    if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise ValueError(f"it returned {score!r:.80} as the score, which is no finite number")
    others = returned if isinstance(returned, Mapping) else {"acc": float(score)}
    logged = {str(key): _loggable(value) for key, value in others.items()}
    if "reward" in logged:  # verl's validation would add it to its own list of that name, and lose count of the rows.
        logged["returned_reward"] = logged.pop("reward")
    return logged | {"score": float(score)}


def _accuracy(results: Mapping[str, Result]) -> Result:
    """The accuracy of a sum: that of a scorer that compares with the ground truth, or else the user's function's."""
    candidates = [name for name in results if name in NEED_GROUND_TRUTH] + [
        "code",
        "reasoning_gym",
        BY_ENVIRONMENT,
        "custom",
    ]
    return next(({"acc": results[name]["acc"]} for name in candidates if "acc" in results.get(name, {})), {})


def _loggable(value: Any) -> Any:
    """Convert a value to a built-in type. verl averages all that is not text, and cannot unpickle users' classes."""
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, str):
        return without_secrets(str(value))
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return str(value)


def _with_opening_tag(part: Function, solution_str: str, **call: Any) -> Any:
    """Give a built-in scorer the <think> that the chat template wrote. The user's function never gets it."""
    opening = "" if solution_str.lstrip().startswith(OPEN_THINKING) else f"{OPEN_THINKING}\n"
    return part(solution_str=opening + solution_str, **call)


def _load(module: str) -> Function:
    return pkgutil.resolve_name(f"amdllm.rewards.{module}:compute_score")


def _load_code(scorer: Scorer) -> Function:
    from amdllm.rewards.code.sandbox import find_isolation
    from amdllm.rewards.code.scorer import compute_score

    isolation = find_isolation(scorer.sandbox or Sandbox(), scorer.sandbox_url, scorer.timeout_s)
    return partial(compute_score, isolation, scorer.timeout_s)


def _load_judge(scorer: Scorer) -> Function:
    from amdllm.rewards.judge import JudgeScorer

    return JudgeScorer(scorer.judge or Judge(), scorer.timeout_s)


def _by_environment(extra_info: Mapping[str, Any], **_: Any) -> Result:
    if EPISODE not in extra_info:
        raise LookupError("the response did not come from an environment")
    return extra_info[EPISODE]


def _by_model(extra_info: Mapping[str, Any], **_: Any) -> Result:
    """Pass on the reward model's score, which the reward worker has put in `extra_info`, or raise its failure."""
    if isinstance(score := extra_info[MODEL_SCORE], str):
        raise RuntimeError(f"the reward model gave no score: {score}")
    return {"score": score}


def _by_source(verl_scorer: Function, plain_sources: set[str], prompt: Any = None, **call: Any) -> Any:
    """Score with the scorer for the row's data_source. Plain rows that verl has none for get the maths scorer."""
    if module := BY_PREFIX.get(call["data_source"].partition("/")[0]):
        return _load(module)(**call)
    try:
        return verl_scorer(**call)
    except NotImplementedError:
        if call["data_source"] not in plain_sources:
            raise LookupError(f"verl has no scorer for the data_source '{call['data_source']}'") from None
    return _load("maths")(**call)


def _with_regex(function: Function, pattern: str | None) -> Function:
    return partial(function, re.compile(str(pattern), re.DOTALL))
