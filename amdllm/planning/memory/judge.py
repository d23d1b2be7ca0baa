"""The GPUs of a reward model: how many hold one copy, and what share of each."""

import math

from amdllm.models.size import ModelSize
from amdllm.planning.batches import divisors
from amdllm.planning.draft import GPUS, JUDGE, Draft
from amdllm.planning.memory.estimate import GIB, JUDGE_SHARE, ROLLOUT_WORKING_BYTES, bytes_of

TP = f"{JUDGE}.rollout.tensor_model_parallel_size"
MOST_WEIGHTS = 0.25  # Of a GPU. More copies score faster than a split one.
CACHED_STEPS = 4  # Scoring ends with the prompt, so the cache holds little more than the step in hand.
MARGIN, MOST_SHARE = 1.25, 0.9


def place_judge(draft: Draft, size: ModelSize | None, gpu_bytes: int | None) -> None:
    gpus = draft[f"{JUDGE}.n_gpus_per_node" if draft[f"{JUDGE}.enable_resource_pool"] else GPUS]
    nodes = draft[f"{JUDGE}.nnodes"] if draft[f"{JUDGE}.enable_resource_pool"] else draft.ranks // gpus
    splits = [tp for tp in divisors(gpus * nodes) if not size or size.heads_split(tp)]
    weights = size.parameters(with_head=False) * bytes_of(draft[f"{JUDGE}.rollout.dtype"]) if size else 0
    least = next((tp for tp in splits if not gpu_bytes or weights / tp <= MOST_WEIGHTS * gpu_bytes), splits[-1])
    if size or draft[TP] not in splits:
        draft.derive(TP, least, "The fewest GPUs for one copy of the reward model.")
    if draft[TP] not in splits:
        heads = f", and {size.heads} heads" if size else ""
        message = f"The reward model asks for {draft[TP]} GPUs, and has {gpus * nodes}{heads}."
        draft.reject(message, TP, mend={TP: least})
    if size and gpu_bytes and draft["memory.check"]:
        _fit_share(draft, size, weights // draft[TP], gpu_bytes)


def _fit_share(draft: Draft, size: ModelSize, weights: int, gpu_bytes: int) -> None:
    engine = draft[f"{JUDGE}.rollout"]
    token_bytes, context = size.cache_bytes(draft[TP], bytes_of(engine.dtype)), engine.max_model_len or size.positions
    least = weights + ROLLOUT_WORKING_BYTES + token_bytes * (context or 0)
    ample = MARGIN * (least + token_bytes * CACHED_STEPS * (engine.max_num_batched_tokens or 0))
    share = min(math.ceil(20 * ample / gpu_bytes) / 20, MOST_SHARE)
    if engine.max_model_len and not draft[f"{JUDGE}.enable_resource_pool"]:  # One that writes text needs more cache.
        draft.derive(JUDGE_SHARE, share, "The reward model's weights and a small KV cache.")
    if draft[JUDGE_SHARE] * gpu_bytes < least:
        message = f"By the estimate, the reward model needs {least / GIB:.0f} GiB of a GPU, more than its share."
        draft.reject(message, JUDGE_SHARE, TP, mend={JUDGE_SHARE: share})
