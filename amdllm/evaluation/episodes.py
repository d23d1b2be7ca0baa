"""Evaluate by whole episodes: those of a run's environment, or of its tools."""

import asyncio
import re
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

from amdllm.core.child import ChildError, ChildProcess
from amdllm.core.planning.draft import ROLLOUT
from amdllm.core.planning.paths import ENVIRONMENT, FUNCTION_TOOLS, TOOL_CLASSES
from amdllm.core.problems import Problem, refusal, warning
from amdllm.core.user_code import file_of, unchanged_or_copy
from amdllm.data.plan import AGENT
from amdllm.data.records import RewardInput
from amdllm.data.survey import SINGLE_TURN
from amdllm.environments.config import EnvironmentKeys
from amdllm.environments.episode import Episode, in_daemon_thread
from amdllm.environments.tool_calls import VERLS_NAMES
from amdllm.environments.transcript import Transcript
from amdllm.evaluation.engines import Generate
from amdllm.evaluation.models import Run, setting
from amdllm.evaluation.vllm_process import SamplingRequest
from amdllm.rewards.worker import describe

MULTI_TURN = f"{ROLLOUT}.multi_turn"
TOOL_SETTINGS = ("max_parallel_calls", "max_tool_response_length", "tool_response_truncate_side")
DEFAULT_CONCURRENCY, UNLIMITED_TURNS = 1024, 10**6


@dataclass
class Play:
    """One episode to be played. It ends with a transcript, a failure, or both."""

    row: RewardInput
    seed: int
    group: int
    transcript: Transcript | None = None
    failure: str | None = None


def choose_environment(flags: Namespace, run: Run | None, problems: list[Problem]) -> EnvironmentKeys | None:
    if flags.environment:
        named = re.fullmatch(r"(.*?)(?::(\w+))?", flags.environment, re.DOTALL)
        assert named, "the pattern matches any text"
        keys = EnvironmentKeys(path=named[1], name=named[2])
    elif run and setting(run, ENVIRONMENT):
        keys = EnvironmentKeys.model_construct(**setting(run, "environment") | {"path": _saved_path(run, ENVIRONMENT)})
    else:
        return _tools_of(run, problems) if run else None
    try:
        ChildProcess().call("amdllm.environments.plan:require_class", keys)
    except ChildError as cause:
        raise refusal(f"{keys.path} cannot be loaded: {cause}.", fix="repair it, or --environment FILE.py") from None
    return keys


def play_all(
    plays: Sequence[Play],
    keys: EnvironmentKeys,
    transcribe: Callable[[Episode], Transcript],
    generate: Generate,
    progress: Callable[[int], None],
) -> None:
    """Play the episodes in waves, with one batch of requests for each turn."""

    async def begin(play: Play, episode: Episode) -> None:
        await episode.reset(play.row)
        play.transcript = transcribe(episode)

    async def play_wave(wave: Sequence[Play], done: int) -> None:
        episodes = [Episode(keys) for _ in wave]
        try:
            await _each(wave, map(begin, wave, episodes))
            while live := [(p, p.transcript) for p in wave if p.transcript and not (p.failure or p.transcript.is_over)]:
                progress(done + len(wave) - len(live))
                requests = [
                    SamplingRequest(
                        (*so_far.prompt, *so_far.response),
                        play.seed + so_far.episode.turns,
                        so_far.turn_tokens,
                        play.group,
                    )
                    for play, so_far in live
                ]
                # The loop must keep an environment's connections alive meanwhile, and Ctrl-C must not wait.
                turns = zip(live, await in_daemon_thread(generate, requests, lambda _: None), strict=True)
                await _each([play for play, _ in live], (so_far.add_turn(turn.tokens) for (_, so_far), turn in turns))
        finally:
            await _each(wave, (episode.close() for episode in episodes))

    size = keys.concurrency or DEFAULT_CONCURRENCY
    with asyncio.Runner() as runner:
        for first in range(0, len(plays), size):
            runner.run(play_wave(plays[first : first + size], first))
    progress(len(plays))


async def _each(plays: Sequence[Play], calls: Iterable[Awaitable[None]]) -> None:
    for play, outcome in zip(plays, await asyncio.gather(*calls, return_exceptions=True), strict=True):
        play.failure = play.failure or (describe(outcome) if outcome else None)


def _tools_of(run: Run, problems: list[Problem]) -> EnvironmentKeys | None:
    agent = setting(run, AGENT, SINGLE_TURN)
    has_functions = setting(run, FUNCTION_TOOLS) and not setting(run, TOOL_CLASSES)
    if agent == "tool_agent" and has_functions and setting(run, f"{MULTI_TURN}.format") in VERLS_NAMES:
        limits = setting(run, MULTI_TURN)
        after_replies = limits["max_user_turns"] and limits["max_user_turns"] + 1
        return EnvironmentKeys(
            path="pkg://amdllm.environments.verl_tools",
            kwargs={"path": _saved_path(run, FUNCTION_TOOLS)} | {name: limits[name] for name in TOOL_SETTINGS},
            max_turns=min(limits["max_assistant_turns"] or UNLIMITED_TURNS, after_replies or UNLIMITED_TURNS),
        )
    if agent != SINGLE_TURN or setting(run, f"{MULTI_TURN}.enable"):
        message = (
            f"{run.name} was trained with tools or an agent that only verl can run, and here it responds in one turn."
        )
        problems.append(warning(message, fix="`amdllm train` with trainer.val_only=true validates with them"))
    return None


def _saved_path(run: Run, key: str) -> str:
    """The user's file, or the run's copy if that has changed or gone."""
    path, copy = run.saved_code(key) or (run.locate(setting(run, key)), None)
    return str(unchanged_or_copy(file, copy)) if copy and (file := file_of(path)) else path
