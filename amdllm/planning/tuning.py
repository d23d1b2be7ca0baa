"""From a job and the hardware to what `tune` and `ab` need. Neither needs verl."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omegaconf import DictConfig

from amdllm.config.compose import Job
from amdllm.config.schema import require_choice
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node
from amdllm.planning.delivery import KEY, Delivery, check_fit
from amdllm.planning.draft import GPUS, POLICY_PATH, ROLLOUT, Draft, refusing_bad_values
from amdllm.planning.environment import Environment, apply_workarounds
from amdllm.planning.experts import moe_shape, rollout_layout
from amdllm.planning.keys import settle_strays
from amdllm.planning.models import assign_models
from amdllm.planning.paths import expanded, place_run, settle_paths
from amdllm.planning.ray_start import ray_start_env
from amdllm.planning.site import Site, find_gpu_site
from amdllm.planning.software import software_problems
from amdllm.problems import Problem, Refusal, has_error, refusal, warning
from amdllm.tuned.recording import Recording, read_recording
from amdllm.tuned.shapes import MoeShape
from amdllm.tuned.tables import LADDER

POSITIVE = (
    "tune.tp", "tune.experts", "tune.topk", "tune.intermediate_size", "tune.hidden_size", "tune.trials",
    "tune.budget_s", "tune.timeout_s", "ab.prompts", "ab.prompt_tokens", "ab.answer_tokens", GPUS,
    f"{ROLLOUT}.data_parallel_size", f"{ROLLOUT}.expert_parallel_size",
)  # fmt: skip
WITHOUT_A_GPU = "tune.dry_run=true platform=mi300x shows what would be tuned, and tune.replay=FILE needs no GPU"


@dataclass(frozen=True)
class TuningPlan:
    name: str
    model: str
    config: DictConfig
    site: Site | None  # None for a replay, and for a dry run with no GPU found or named.
    shape: MoeShape
    ranks: int  # That share the layer.
    batch_sizes: tuple[int, ...]
    env: dict[str, str]
    ray_start_env: dict[str, str | None]
    problems: list[Problem]
    recording: Recording | None = None

    def refuse_if_broken(self) -> None:
        if has_error(self.problems):
            raise Refusal(*self.problems)


def plan_tuning(job: Job, nodes: Sequence[Node], shell: Mapping[str, str] = os.environ) -> TuningPlan:
    with refusing_bad_values():
        draft = Draft(job)
        _refuse_bad_keys(draft)
        place_run(draft, f"tune-{job.name}".removesuffix("-run"), shell)
        if draft["tune.replay"]:
            return _plan_replay(draft)
        return _plan_on_gpus(draft, nodes, shell, draft["tune.dry_run"], WITHOUT_A_GPU)


def plan_ab(job: Job, nodes: Sequence[Node], shell: Mapping[str, str] = os.environ) -> tuple[TuningPlan, Delivery]:
    with refusing_bad_values():
        draft = Draft(job)
        _refuse_bad_keys(draft)
        if not draft[KEY]:
            raise refusal("There is nothing to compare with.", KEY, fix=f"{KEY}=THE_RUN_FOLDER_OF_AMDLLM_TUNE")
        if draft["ab.rounds"] < 2:
            raise refusal("One round gives no interval.", "ab.rounds", fix="ab.rounds=2 or more")
        if draft[key := f"{ROLLOUT}.quantization"]:
            message = "verl quantises weights as it sends them, so vLLM alone would run another kernel."
            raise refusal(message, key, fix=f"{key}=null, with model= a checkpoint that is stored quantised")
        delivery = Delivery.of(draft[KEY])
        place_run(draft, f"ab-{job.name}".removesuffix("-run"), shell)
        plan = _plan_on_gpus(draft, nodes, shell, dry=False, without_a_gpu="run it where the files were tuned")
        assert plan.site, "only a dry run has none"
        check_fit(draft, plan.site, delivery.source, plan.shape)
        if max(plan.site.gpus) < plan.ranks:
            message = f"vLLM needs {plan.ranks} GPUs on one node, and the most found is {max(plan.site.gpus)}."
            raise refusal(message, "tune.tp", fix="run it on a larger node")
        return plan, delivery


def _refuse_bad_keys(draft: Draft) -> None:
    settle_strays(draft)
    if has_error(draft.problems):
        raise Refusal(*draft.problems)
    require_choice(draft.config, "tune.search", ("guided", "random", "exhaustive"))
    require_choice(draft.config, "tune.routing", ("uniform", "skewed"))
    for key in POSITIVE:
        kind, words = (float, "a time") if key.endswith("_s") else (int, "a whole number")
        if draft[key] is not None and not (type(draft[key]) is kind and draft[key] > 0):
            raise refusal(f"'{draft[key]}' is not {words} above 0.", key, fix=f"{key}=1 or more")
    if (sizes := draft["tune.batch_sizes"]) is not None and not (
        sizes and all(type(n) is int and n > 0 for n in sizes)
    ):
        raise refusal(f"{sizes} are not batch sizes.", "tune.batch_sizes", fix="tune.batch_sizes=[1,64,4096]")
    if (name := draft["tune.device_name"]) is not None and not name.strip():
        raise refusal("The device name is empty.", "tune.device_name", fix="leave it out, and vLLM is asked")


def _plan_replay(draft: Draft) -> TuningPlan:
    path = expanded(draft["tune.replay"], "tune.replay")
    recording = read_recording(path)
    sizes = tuple(sorted(set(draft["tune.batch_sizes"] or recording.default_us)))
    if unknown := set(sizes) - set(recording.default_us):
        fix = f"tune.batch_sizes=[{','.join(map(str, recording.default_us))}]"
        raise refusal(f"{path} has no timings for {min(unknown)} tokens.", "tune.batch_sizes", fix=fix)
    return TuningPlan(draft.job.name, str(path), draft.config, None, recording.shape, 1, sizes, {}, {}, [], recording)


def _plan_on_gpus(
    draft: Draft, nodes: Sequence[Node], shell: Mapping[str, str], dry: bool, without_a_gpu: str
) -> TuningPlan:
    assign_models(draft, example="+recipe=grpo_qwen3_moe")
    site = find_gpu_site(draft, nodes, may_assume=dry, fix=without_a_gpu)
    if site:
        draft.config.platform = site.platform
        settle_paths(draft, site, shell)
        draft.derive(GPUS, min(site.gpus), "The GPUs that were found.")
    ranks, expert_parallel = _layout(draft)
    shape = moe_shape(draft, draft[POLICY_PATH], ranks, expert_parallel)
    if not site and not dry:
        raise refusal("vLLM's kernel needs a GPU, and none is in reach.", "platform", fix=without_a_gpu)
    env, start_env = _environment(draft, site, shell) if site else ({}, {})
    if site and shape.weights.group and family(site.platform) == "cuda":
        message = "On NVIDIA GPUs vLLM prefers Marlin for these weights, which reads no tuned file."
        draft.problems.append(
            warning(message, "model", fix="use vLLM 0.27 with --moe-backend triton, as tuning_run sets")
        )
    sizes = tuple(sorted(set(draft["tune.batch_sizes"] or LADDER)))
    model = draft[POLICY_PATH]
    return TuningPlan(draft.job.name, model, draft.config, site, shape, ranks, sizes, env, start_env, draft.problems)


def _layout(draft: Draft) -> tuple[int, bool]:
    """As `train` would lay the recipe out. A bare model gets vLLM's own default of one rank."""
    unset = "${gpus_up_to:2}" if draft.job.has_recipe else 1
    draft.derive(key := f"{ROLLOUT}.tensor_model_parallel_size", unset, "As in training.")
    if type(draft[key]) is not int or draft[key] < 1:
        raise refusal(f"'{draft[key]}' is not a whole number above 0.", key, fix=f"{key}=1 or more")
    ranks, expert_parallel = rollout_layout(draft)
    chosen = draft["tune.expert_parallel"]
    return draft["tune.tp"] or ranks, expert_parallel if chosen is None else chosen


def _environment(draft: Draft, site: Site, shell: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str | None]]:
    draft.replace(f"{ROLLOUT}.name", "vllm", "Its kernel is the one that is timed.")
    env = Environment(draft, site, shell)
    applied = apply_workarounds(draft, site, env, job="tune")
    if not site.assumed:
        draft.problems += software_problems(site.nodes, site.platform, ("torch", "triton", "vllm"), ("ray", "vllm"))
    return env.values(), ray_start_env(draft, site, applied)
