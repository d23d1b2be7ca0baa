"""The checks that `launch` makes on this machine, before anything is submitted."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec

from amdllm.core.commands import TRAINING_KINDS
from amdllm.core.config.compose import compose_job
from amdllm.core.config.schema import own_defaults
from amdllm.core.hardware.node import Node
from amdllm.core.planning.draft import GPUS, NODES, Draft, refusing_bad_values
from amdllm.core.planning.keys import check_common_keys
from amdllm.core.problems import Problem, Refusal, has_error, refusal, warning
from amdllm.core.secrets import API_KEY
from amdllm.launching.request import LaunchRequest
from amdllm.launching.skyserve import as_service
from amdllm.models.plan import assign_models
from amdllm.rl.plan import check_keys, make_plan
from amdllm.serving.plan import check_exposure, check_serving_keys
from amdllm.supervised.plan import check_supervised_job
from amdllm.tuning.gemm.plan import plan_gemms
from amdllm.tuning.moe.plan import plan_tuning

NO_GPUS = Node("this machine", "cpu", installed_gpus=0, cores=1)  # With it, a plan assumes the nodes' GPUs.
ONLY_HERE = warning("That was checked on this machine.", fix="launcher.check=false leaves every check to the nodes")


def check(request: LaunchRequest) -> list[Problem]:
    """Return the warnings, or raise a refusal."""
    if request.points:  # Each point of a sweep runs on the nodes that the largest one needs.
        sized = request.options.model_copy(update={"nodes": request.nodes, "gpus_per_node": request.gpus_per_node})
        points = [replace(point, options=sized) for point in request.points]
        return list(dict.fromkeys(problem for point in points for problem in check(point)))
    if request["cluster.address"]:
        message = "The recipe names a cluster, which the launched command would join in place of its own."
        raise refusal(message, "cluster.address", fix="take it out of the recipe")
    warnings = [*_check_secrets(request), *_check_storage(request)]
    if not request.options.check or request.takes_flags:
        return warnings
    try:
        with refusing_bad_values():
            problems = _CHECKS.get(request.command, _check_key_names)(request)
    except Refusal as refused:
        problems = list(refused.problems)
    if has_error(problems):
        raise Refusal(*problems, ONLY_HERE)
    return problems + warnings


def _check_storage(request: LaunchRequest) -> Iterator[Problem]:
    if request.options.launcher != "skypilot" or request.is_service:
        return
    key, storage = "launcher.storage", request.options.storage or ""
    fix = f"{key}=NAME of a SkyPilot volume that every node can write to"
    if request.options.spot and not storage:
        raise refusal("A spot job loses its nodes' disks, and with them the run.", key, fix=f"{fix}, or a bucket's URL")
    if request.nodes > 1 and "://" in storage:
        yield warning("A run appends, renames and locks, which many shared mounts of a bucket cannot.", key, fix=fix)
    elif request.nodes > 1 and not storage and request.command in TRAINING_KINDS:
        yield warning("Training will be refused unless the nodes already share the run folder.", key, fix=fix)


def _check_secrets(request: LaunchRequest) -> Iterator[Problem]:
    if request.options.launcher != "ray":
        return
    for name in filter(os.environ.get, request.options.secrets):
        fix = "if the job needs it, export it on the nodes before Ray starts there"
        yield warning(f"{name} stays here, since Ray shows a job's variables in its logs.", fix=fix)


def _check_key_names(request: LaunchRequest) -> list[Problem]:
    """Find unknown keys. Without verl on this machine, only those in amdllm's own sections count."""
    job = request.job
    if not find_spec("verl"):
        own = [unknown for unknown in job.unknown_keys if unknown.key.partition(".")[0] in own_defaults()]
        job = replace(job, unknown_keys=own)
    check_common_keys(draft := Draft(job))
    return draft.problems


def _check_training(request: LaunchRequest) -> list[Problem]:
    if not find_spec("verl"):
        unchecked = warning("verl is not installed here, so its keys were not checked.", fix="the nodes check them")
        return [*_check_key_names(request), unchecked]
    knows_size = request.options.launcher != "ray" or {NODES, GPUS} <= request.job.given
    return _plan_on_assumed_gpus(request) if knows_size and request.needs_gpus else _check_values(request)


def _plan_on_assumed_gpus(request: LaunchRequest) -> list[Problem]:
    assumed = [f"{NODES}={request.nodes}", f"{GPUS}={request.gpus_per_node}"]
    size = [arg for arg in assumed if arg.partition("=")[0] not in request.job.given]
    platform = ["platform=rocm"] if request["platform"] == "auto" else []
    return make_plan(compose_job([*request.argv, *size, *platform]), [NO_GPUS], dry=True, shell={}).problems


def _check_values(request: LaunchRequest) -> list[Problem]:
    check_keys(draft := Draft(request.job), shell={})
    if not has_error(draft.problems):
        assign_models(draft)
    return draft.problems


def _check_supervised(request: LaunchRequest) -> list[Problem]:
    """Check the keys, but not the model or the data, which may exist only on the nodes."""
    check_supervised_job(draft := Draft(request.job), request.command)
    return draft.problems


def _check_tuning(request: LaunchRequest) -> list[Problem]:
    if has_error(problems := _check_key_names(request)):
        return problems
    planner = plan_gemms if request["tune.gemms"] else plan_tuning
    if not request["tune.replay"] and not request["tune.gemms"]:
        assign_models(Draft(request.job), example="+recipe=grpo_qwen3_moe", generates=False)
    try:
        job = replace(compose_job([*request.argv, "tune.dry_run=true"], needs_verl=False), unknown_keys=[])
        return problems + planner(job, [NO_GPUS], shell={}).problems
    except Refusal as refused:
        return problems + [_soften_missing_input(problem) for problem in refused.problems]


def _check_serving(request: LaunchRequest) -> list[Problem]:
    if has_error(problems := _check_key_names(request)):
        return problems
    argv = as_service(request).argv if request.is_service else request.argv
    check_serving_keys(draft := Draft(replace(compose_job(argv, needs_verl=False), unknown_keys=[])))
    # A Ray job takes the API key from its head, and after a dry run the user passes it to the scheduler.
    may_come_later = request.options.launcher == "ray" or request.options.dry_run
    check_exposure(draft, has_key=may_come_later or bool(os.environ.get(API_KEY)))
    return problems + draft.problems


def _soften_missing_input(problem: Problem) -> Problem:
    """Turn an error about an input of `tune` into a warning, since the nodes may have that input."""
    is_about_input = problem.keys in (("model",), ("tune.replay",), ("tune.gemms",))
    return replace(problem, severity="warning") if is_about_input else problem


# Any other command that takes keys has only their names checked.
_CHECKS: dict[str, Callable[[LaunchRequest], list[Problem]]] = {
    "train": _check_training,
    "sft": _check_supervised,
    "dpo": _check_supervised,
    "reward_model": _check_supervised,
    "tune": _check_tuning,
    "serve": _check_serving,
}
