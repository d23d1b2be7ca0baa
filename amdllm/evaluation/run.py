"""Generate and score the responses of one model after another."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from amdllm.core.console import ProgressBar, output_to
from amdllm.core.problems import RunFailure
from amdllm.environments.episode import Episode
from amdllm.environments.transcript import Transcript
from amdllm.evaluation.engines import Generate, Progress, open_engine
from amdllm.evaluation.episodes import Play, play_all
from amdllm.evaluation.examples import Example
from amdllm.evaluation.plan import EvaluationPlan
from amdllm.evaluation.prompts import Model
from amdllm.evaluation.responses import ResponsesByModel, ScoredResponse, write_responses
from amdllm.evaluation.scoring import ScoringPlan
from amdllm.evaluation.vllm_process import SamplingRequest
from amdllm.rewards.pool import ScorerPool, ScoringError
from amdllm.rewards.scorer import BY_ENVIRONMENT, EPISODE, Result

PROMPT_TAIL_TOKENS = 8  # Enough to hold an opening <think>.
PROGRESS_LINES = 4  # For each phase, where there is no terminal to show a bar.


class _Response(NamedTuple):
    text: str
    tokens: int
    is_truncated: bool
    episode: Result | str | None = None  # Its result, or the cause of its failure.


def run_evaluation(plan: EvaluationPlan, out: Path | None, bar: ProgressBar) -> ResponsesByModel:
    by_model = {}
    for name, model in plan.models.items():
        by_model[name] = _evaluate_model(plan, name, model, bar)
        if out:  # After each model, in case a later one fails.
            write_responses(out, by_model)
    return by_model


@contextmanager
def temporary_log() -> Iterator[None]:
    """Send what engines and scorers print to a temporary log, which is kept and named only after a failure."""
    with tempfile.NamedTemporaryFile(prefix="amdllm-evaluate-", suffix=".log", delete=False) as file:
        log, is_kept = Path(file.name), False
    try:
        with output_to(log):
            yield
    except RunFailure as failure:
        is_kept = True
        raise RunFailure(f"{failure}\n  log: {log}") from None
    finally:
        if not is_kept:
            log.unlink()


def _evaluate_model(plan: EvaluationPlan, name: str, model: Model, bar: ProgressBar) -> list[ScoredResponse]:
    sampling, count = plan.sampling, len(plan.examples) * plan.sampling.samples
    progress = _progress(bar, f"{name}: generating", count)
    with open_engine(model, sampling, plan.machine, count, plan.max_prompt_tokens + sampling.max_tokens) as generate:
        responses = (_play if plan.environment else _respond)(plan, model, generate, progress)
    prompt = model.prompts[plan.examples[0].key]
    scoring = plan.scoring.for_prompts(model.tokenizer().decode(prompt[-PROMPT_TAIL_TOKENS:], skip_special_tokens=True))
    places = product(plan.examples, range(sampling.samples))
    return _score(scoring, list(zip(places, responses, strict=True)), _progress(bar, f"{name}: scoring", count))


def _respond(plan: EvaluationPlan, model: Model, generate: Generate, progress: Progress) -> list[_Response]:
    requests = [
        SamplingRequest(model.prompts[example.key], seed, plan.sampling.max_tokens, group, example.images)
        for group, example in enumerate(plan.examples)
        for seed in plan.sampling.seeds(example)
    ]
    decode = partial(model.tokenizer().decode, skip_special_tokens=True)  # As verl's reward managers decode.
    return [
        _Response(decode(tokens), len(tokens), is_truncated) for tokens, is_truncated in generate(requests, progress)
    ]


def _play(plan: EvaluationPlan, model: Model, generate: Generate, progress: Progress) -> list[_Response]:
    keys, tokenizer = plan.environment, model.tokenizer()
    assert keys, "the plan has an environment"

    def transcribe(episode: Episode) -> Transcript:
        transcript = Transcript(
            episode, tokenizer, model.spec.variables, plan.sampling.max_tokens, keys.max_turn_tokens
        )
        if (tokens := len(transcript.prompt)) > plan.max_prompt_tokens:
            raise ValueError(
                f"an episode opens with {tokens:,} tokens, and --max-prompt-tokens is {plan.max_prompt_tokens:,}"
            )
        return transcript

    def response(play: Play) -> _Response:
        if not (played := play.transcript):
            return _Response("", 0, False, play.failure)
        text = tokenizer.decode(played.response, skip_special_tokens=True)
        is_truncated = played.is_truncated or len(played.response) >= plan.sampling.max_tokens
        return _Response(text, len(played.response), is_truncated, play.failure or played.episode.result)

    plays = [
        Play(example.reward_input, seed, group)
        for group, example in enumerate(plan.examples)
        for seed in plan.sampling.seeds(example)
    ]
    play_all(plays, keys, transcribe, generate, progress)
    return list(map(response, plays))


def _score(
    scoring: ScoringPlan, responses: Sequence[tuple[tuple[Example, int], _Response]], progress: Progress
) -> list[ScoredResponse]:
    def score(placed: tuple[tuple[Example, int], _Response]) -> ScoredResponse:
        (example, sample), response = placed
        call, result, failure = example.reward_input.call_with(response.text), {}, None
        added = scoring.extra_info | (
            {EPISODE: response.episode} if BY_ENVIRONMENT in scoring.task.scorer.weights else {}
        )
        try:
            if isinstance(response.episode, str):
                raise ScoringError(response.episode)
            result = pool.score(call | {"extra_info": call["extra_info"] | added})
        except ScoringError as cause:
            failure = str(cause)
        if (metric := scoring.metric(result)) is None:
            failure = failure or f"it returned no number as '{scoring.key or 'acc'}'"
        is_correct = metric is not None and scoring.is_correct(metric)
        return ScoredResponse(example, sample, *response[:3], result, failure, metric, is_correct)

    scored = []
    # Unlike an executor's, these threads are not joined at exit, so Ctrl-C does not wait for a scorer's timeout.
    with ScorerPool(scoring.task, scoring.processes, scoring.env) as pool, ThreadPool(scoring.processes) as threads:
        for response in threads.imap(score, responses):
            scored.append(response)
            progress(len(scored))
    return scored


def _progress(bar: ProgressBar, description: str, total: int) -> Progress:
    last_line = -1

    def show(done: int) -> None:
        nonlocal last_line
        line = done * PROGRESS_LINES // total
        bar.move(done, total)
        is_new_line = last_line < line < PROGRESS_LINES and (total > 1000 or not done)
        bar.say(description, f"{done:,}/{total:,}", is_new_line)
        last_line = line

    show(0)
    return show
