"""Whether `tune` searches the trainer's kernels, and for which layer and sizes."""

from dataclasses import dataclass, replace

from amdllm.core.planning.draft import POLICY_PATH, Draft
from amdllm.core.problems import refusal
from amdllm.tuned_files.moe.plan import moe_shape
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuned_files.moe.weights import Weights
from amdllm.tuned_files.workload import Workload
from amdllm.tuning.workload import training_sizes

KEY, TOKENS_KEY = "tune.training", "tune.training_tokens"


@dataclass(frozen=True)
class TrainingKernels:
    shape: MoeShape  # The whole layer in 16 bits, since FSDP gathers it on every rank.
    tokens: tuple[int, ...]


def plan_training_kernels(draft: Draft, workload: Workload | None) -> TrainingKernels | None:
    if draft[KEY] is False or not (draft[KEY] or draft[TOKENS_KEY] or workload or draft.job.has_recipe):
        return None
    shape = moe_shape(draft, draft[POLICY_PATH], ranks=1, expert_parallel=False)
    if not shape.gated:
        if draft[KEY]:
            raise refusal("The trainer's kernels compute only gated experts.", KEY, fix=f"{KEY}=false")
        return None
    weights = Weights(shape.weights.activations, shape.weights.activations)
    tokens = tuple(sorted(set(draft[TOKENS_KEY] or training_sizes(workload))))
    return TrainingKernels(replace(shape, weights=weights), tokens)
