"""Rehearse a job's scorer on its data, and turn what happens into problems."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from amdllm.data import gsm8k
from amdllm.data.records import Sample
from amdllm.planning.cache import remembered, stamp
from amdllm.planning.datasets import Dataset
from amdllm.planning.draft import Draft
from amdllm.planning.site import Reach
from amdllm.problems import error, warning
from amdllm.rewards.rehearsal import Attempt, Rehearsal, rehearse
from amdllm.rewards.scorer import Scorer
from amdllm.rewards.worker import Task

KEY, CUSTOM, JUDGE = "scoring.scorer", "reward.custom_reward_function", "reward.reward_model"
PATH = f"{CUSTOM}.path"


def rehearse_scorer(
    draft: Draft, scorer: Scorer, datasets: list[Dataset], env: Mapping[str, str], reach: Reach, is_guarded: bool
) -> Rehearsal:
    key = PATH if "custom" in scorer.weights else KEY
    file = (
        Path(scorer.path.removeprefix("file://"))
        if key == PATH and scorer.path and "pkg://" not in scorer.path
        else None
    )
    if file and not file.is_file():
        report = warning if reach.on_cluster else error  # Its nodes may have what this machine lacks.
        draft.problems.append(report(f"{file} does not exist here.", key, fix=f"{key}=FILE.py"))
        return Rehearsal()
    if not draft["scoring.rehearse"]:
        return Rehearsal()
    samples = [] if draft[f"{JUDGE}.enable"] else _samples(datasets)  # A reward model is not up yet.
    task = Task(scorer, draft["scoring.timeout_s"], {}, off_main_thread=not is_guarded)
    run = partial(rehearse, task, samples, env)
    # The user's function may import files that have changed, so a run always rehearses it anew.
    rehearsal = run() if reach.must and key == PATH else remembered((task, samples, env, stamp(file)), run, _is_clean)
    _report(draft, key, scorer, rehearsal)
    return rehearsal


def _samples(datasets: list[Dataset]) -> list[Sample]:
    """Of each data_source in each split. With many, one row of each."""
    groups = [group for dataset in datasets for found in dataset.surveys.values() for group in found.samples.values()]
    return [sample for group in groups for sample in (group if len(groups) <= 8 else group[:1])]


def _is_clean(rehearsal: Rehearsal) -> bool:
    return not rehearsal.load_failure and not rehearsal.failures


def _report(draft: Draft, key: str, scorer: Scorer, rehearsal: Rehearsal) -> None:
    mend = "mend the function; scoring.rehearse=false if it works only on the nodes" if key == PATH else f"{KEY}=exact"
    if rehearsal.load_failure:
        fix = mend if key == PATH else "install amdllm with its [train] extra"
        draft.problems.append(error(f"The reward cannot be loaded: {rehearsal.load_failure}.", key, fix=fix))
    by_source: dict[str, list[Attempt]] = {}
    for attempt in rehearsal.attempts:
        by_source.setdefault(attempt.sample.data_source, []).append(attempt)
    for source, attempts in by_source.items():
        failed = [attempt for attempt in attempts if isinstance(attempt.outcome, str)]
        scores = {result["score"] for result in rehearsal.results(source)}
        if failed and "verl has no scorer" in str(failed[0].outcome):
            message = f"verl has no scorer for the data_source '{source}' ({failed[0].sample.place})."
            draft.problems.append(error(message, key, fix=f"{KEY}={'gsm8k' if 'gsm8k' in source.lower() else 'math'}"))
        elif failed:
            message = (
                f"The reward failed on {len(failed)} of {len(attempts)} trial answers. For {failed[0].response!r:.80} "
                f"to {failed[0].sample.place}: {failed[0].outcome}."
            )
            is_fatal = len(failed) > draft["scoring.max_failed_share"] * len(attempts)
            draft.problems.append((error if is_fatal else warning)(message, key, fix=mend))
        elif len(scores) == 1 and scorer.weights.keys() - {"format"}:
            truth = attempts[0].sample.ground_truth
            message = (
                f"Right and wrong answers to the rows of '{source}' all scored {scores.pop():g}, which would teach "
                f"nothing. The ground truth of {attempts[0].sample.place} is {truth!r:.80}."
            )
            if list(scorer.weights) == ["by_source"] and source == gsm8k.SOURCE:
                draft.problems.append(error(message, key, fix=f"{KEY}=math"))
            else:
                draft.problems.append(
                    warning(message, key, fix="none, if the scorer wants a format that was not tried")
                )
