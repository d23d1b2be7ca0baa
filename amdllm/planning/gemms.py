"""From `tune.gemms` and the hardware to the dense GEMMs that are worth tuning."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from omegaconf import ListConfig

from amdllm.config.compose import Job
from amdllm.hardware.node import Node
from amdllm.planning.draft import POLICY_PATH, ROLLOUT, Draft, refusing_bad_values
from amdllm.planning.experts import rollout_config
from amdllm.planning.gemm_use import likely_library
from amdllm.planning.models import assign_models
from amdllm.planning.paths import expanded, place_run
from amdllm.planning.workers import (
    GEMMS_KEY,
    WorkerPlan,
    refuse_bad_keys,
    settle_site,
    tensor_ranks,
    worker_environment,
)
from amdllm.problems import Refusal, counted, refusal, warning
from amdllm.tuned.gemm.layers import GRAPH_SIZES, linear_layers, model_calls
from amdllm.tuned.gemm.reading import take_census
from amdllm.tuned.gemm.selection import Selection, padded_for_aiter, padded_to_graphs, select_linear
from amdllm.tuned.gemm.shape import GemmShape
from amdllm.tuned.gemm.table import AITER

FROM_THE_MODEL, USUAL_TOP = "model", 40
ONLY_FOR_EXPERTS = (
    "expert_parallel", "experts", "topk", "intermediate_size", "hidden_size", "dtype", "block_shape", "device_name",
    "routing", "search", "trials", "timeout_s", "seed", "replay",
)  # fmt: skip
WITHOUT_A_GPU = "tune.dry_run=true platform=mi300x shows what would be tuned"


@dataclass(frozen=True)
class GemmPlan(WorkerPlan):
    source: str
    selection: Selection
    graph_sizes: tuple[int, ...]
    top: int

    @property
    def likely_library(self) -> str:
        return likely_library(self.config.platform, self.env)

    def calls_for(self, library: str) -> dict[GemmShape, int]:
        calls = self.selection.calls
        return padded_for_aiter(calls, self.graph_sizes) if library == AITER else calls


def plan_gemms(job: Job, nodes: Sequence[Node], shell: Mapping[str, str] = os.environ) -> GemmPlan:
    with refusing_bad_values():
        draft = Draft(job)
        refuse_bad_keys(draft)
        logs, dry = _logs(draft), draft["tune.dry_run"]
        _refuse_idle_keys(draft, ONLY_FOR_EXPERTS + ("batch_sizes",) * bool(logs))
        place_run(draft, f"tune-{job.name}".removesuffix("-run"), shell)
        if has_model := bool(not logs or draft["model"] or draft.is_given(POLICY_PATH)):
            assign_models(draft, example=f"{GEMMS_KEY}=A_LOG_OF_ITS_SHAPES", generates=False)
        site = settle_site(draft, nodes, shell, dry, WITHOUT_A_GPU)
        ranks, sizes = tensor_ranks(draft), _graph_sizes(draft)
        selection = _from_logs(draft, logs, sizes, has_model) if logs else _from_model(draft, ranks, sizes)
        source = ", ".join(logs) or f"the model's layers on {counted(ranks, 'GPU')}"
        if not selection.calls:
            reasons = "".join(f" {count:,} {reason}." for reason, count in selection.left_out.items())
            fix = "give a log of a model with 16-bit linear layers"
            raise refusal(f"No shape in {source} can be tuned.{reasons}", GEMMS_KEY, fix=fix)
        if not site and not dry:
            raise refusal("Tuning needs a GPU, and none is in reach.", "platform", fix=WITHOUT_A_GPU)
        env, start_env = worker_environment(draft, site, shell) if site else ({}, {})
        top = draft["tune.top"] or (USUAL_TOP if logs else len(selection.calls))
        model = draft[POLICY_PATH] if has_model else ""
        return GemmPlan(
            job.name, model, draft.config, site, ranks, env, start_env, draft.problems, source, selection, sizes, top
        )


def _logs(draft: Draft) -> list[str]:
    given = draft[GEMMS_KEY]
    logs = list(given) if isinstance(given, ListConfig) else [given]
    if not logs or not all(isinstance(log, str) and log.lower() not in ("", "true", "false") for log in logs):
        fix = f"{GEMMS_KEY}=LOG, {GEMMS_KEY}=[LOG,LOG], a run folder, or {GEMMS_KEY}={FROM_THE_MODEL}"
        raise refusal(f"'{given}' names no shapes.", GEMMS_KEY, fix=fix)
    return [] if given == FROM_THE_MODEL else logs


def _refuse_idle_keys(draft: Draft, names: Sequence[str]) -> None:
    """A recipe may hold them for its experts."""
    if keys := [key for name in names if (key := f"tune.{name}") in draft.job.typed]:
        message = f"With {GEMMS_KEY}={draft[GEMMS_KEY]}, this would have no effect."
        raise refusal(message, *keys, fix="leave it out; docs/gemms.md lists the keys for GEMMs")


def _graph_sizes(draft: Draft) -> tuple[int, ...]:
    if (sizes := draft["tune.graph_sizes"]) is None:
        sizes = draft[f"{ROLLOUT}.cudagraph_capture_sizes"] or GRAPH_SIZES
    if not isinstance(sizes, ListConfig | tuple) or not all(type(size) is int and size > 0 for size in sizes):
        raise refusal(
            f"{sizes} are not batch sizes.", "tune.graph_sizes", fix="tune.graph_sizes=[8,64], or [] for none"
        )
    return tuple(sorted(sizes))


def _from_logs(draft: Draft, logs: list[str], sizes: tuple[int, ...], has_model: bool) -> Selection:
    try:
        census = take_census([expanded(log, GEMMS_KEY) for log in logs])
    except Refusal as refused:
        raise Refusal(*(replace(problem, keys=(GEMMS_KEY,)) for problem in refused.problems)) from None
    draft.problems += census.problems()
    selection, heads = select_linear(census.calls()), set()
    if has_model:
        config = rollout_config(draft)
        for ranks in range(1, 17):  # The log has a layout of its own.
            with suppress(Refusal):
                heads.add(linear_layers(config, ranks, "", "")[-1][1:3])
    return Selection(padded_to_graphs(selection.calls, sizes, heads), selection.left_out)


def _from_model(draft: Draft, ranks: int, sizes: tuple[int, ...]) -> Selection:
    config = rollout_config(draft)
    if draft[f"{ROLLOUT}.quantization"]:
        config = {**config, "quantization_config": {"quant_method": "fp8"}}
    if not draft["tune.batch_sizes"]:
        message = "With no log, only the batch sizes of decoding are known, and all count alike."
        draft.problems.append(warning(message, GEMMS_KEY, fix=f"run with log_shapes=true, then {GEMMS_KEY}=THAT_RUN"))
    layers = linear_layers(config, ranks, draft[POLICY_PATH], "tune.tp")
    return select_linear(model_calls(layers, draft["tune.batch_sizes"] or sizes or GRAPH_SIZES))
