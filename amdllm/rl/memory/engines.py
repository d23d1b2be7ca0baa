"""How the vLLM engines of the rollout and the reward model share a GPU's memory with training."""

import math
from collections.abc import Callable

from amdllm.core.hardware.gpus import GIB
from amdllm.core.planning.draft import ACTOR, GPUS, REWARD_MODEL, ROLLOUT, Draft
from amdllm.core.planning.environment import Environment
from amdllm.core.planning.resources import Resources
from amdllm.models.plan import length_key
from amdllm.models.size import ModelSize
from amdllm.rl.memory.estimate import (
    BLOCK_PADDING,
    CACHE,
    OPTIONS,
    REWARD_MODEL_SHARE,
    ROLLOUT_WORKING_BYTES,
    SHARE,
    Load,
    bytes_of,
    cache_bytes,
    estimate,
    loading_bytes,
    rollout_bytes,
)
from amdllm.rl.memory.search import AIMS, EFFICIENT_TOKENS, Changes, changed
from amdllm.rl.planning import parallel
from amdllm.rl.planning.batches import divisors
from amdllm.rl.planning.decoding import SPECULATIVE
from amdllm.rl.planning.lengths import BUDGET
from amdllm.rl.planning.rewards import FILTER
from amdllm.rl.planning.speed import (
    NO_BARRIER,
    STATE_CACHE_OPTIONS,
    has_quick_start,
    has_quick_sync_steps,
    samples_per_server,
)
from amdllm.tuned_files.delivery import MOE_BACKEND

SLEEPS = f"{ROLLOUT}.free_cache_engine"
SHARE_MARGIN = 1.15
MAX_RESIDENT_SHARE = 0.3
MAX_SLEEPING_SHARE = 0.7  # The most that verl's tuning guide advises.
# The engine options with which the estimate still holds.
KNOWN_OPTIONS = {
    "attention_backend", "disable_custom_all_reduce", "distributed_executor_backend", "gdn_prefill_backend",
    "language_model_only", "logits_processors", "scheduler_cls", "worker_cls",
}  # fmt: skip
# These keys change the number or the size of the recurrent states that vLLM keeps for each sequence.
STATE_KEYS = (
    f"{ROLLOUT}.enable_prefix_caching", f"{ROLLOUT}.mtp.enable", SPECULATIVE,
    *(f"{OPTIONS}.{option}" for option in (*STATE_CACHE_OPTIONS, "mamba_cache_dtype", "mamba_ssm_cache_dtype")),
)  # fmt: skip
# The reward model
TP = f"{REWARD_MODEL}.rollout.tensor_model_parallel_size"
MAX_WEIGHTS = 0.25  # Of a GPU. More copies score faster than a split one.
CACHED_STEPS = 4  # Scoring ends with the prompt, so the cache holds little more than the step in hand.
MARGIN, MAX_SHARE = 1.25, 0.9


def prefer_sleep_mode_off(
    draft: Draft, load: Load, asleep: Changes, search: Callable[[Changes], Changes | None]
) -> Changes:
    """The settings with vLLM's sleep mode off, if that costs no checkpointing, offload or efficient micro-batch.

    Otherwise `asleep`, the best settings with it on.
    """
    is_open = draft[SLEEPS] and not (draft.is_given(SLEEPS) or draft.is_given(SHARE))
    share = sufficient_share(draft, load)
    resident = search({SLEEPS: False, SHARE: share}) if is_open and share <= MAX_RESIDENT_SHARE else None
    if not resident or resident[SHARE] < share:
        return asleep
    needs_more_saving = any(resident[key] for key, value in asleep.items() if value is False)
    budget = BUDGET[ACTOR]
    is_efficient = budget not in asleep or resident[budget] >= min(asleep[budget], 2 * EFFICIENT_TOKENS)
    return resident if is_efficient and not needs_more_saving else asleep


def with_larger_cache(draft: Draft, load: Load, changes: Changes) -> Changes:
    """Raise the share of a vLLM that sleeps during the update, while a step would otherwise preempt responses."""
    settings = changed(draft.__getitem__, changes)
    if draft.is_given(SHARE) or settings(CACHE) or not (settings(SLEEPS) and _knows_the_steps_cache(draft, load)):
        return changes

    def fits(share: float) -> bool:
        return sum(estimate(load, changed(settings, {SHARE: share}))["generate"].values()) <= AIMS[0] * load.gpu_bytes

    most = min(sufficient_share(draft, load), MAX_SLEEPING_SHARE)
    larger = [step / 20 for step in range(20) if settings(SHARE) < step / 20 <= most]
    return changes | {SHARE: max(filter(fits, larger), default=settings(SHARE))}


def sufficient_share(draft: Draft, load: Load) -> float:
    """The share of a GPU in which vLLM holds all of a step's responses at their limit, or 1 if that is not known."""
    if not _knows_the_steps_cache(draft, load):
        return 1.0
    needed = SHARE_MARGIN * rollout_bytes(load, draft.__getitem__, _cached_tokens(draft, load.sizes[ACTOR]))
    return math.ceil(20 * needed / load.gpu_bytes) / 20


def _knows_the_steps_cache(draft: Draft, load: Load) -> bool:
    return has_quick_sync_steps(draft) and _has_known_cache(draft, load)


def _has_known_cache(draft: Draft, load: Load) -> bool:
    """vLLM also sets memory aside for a vision tower, and for the states of prefixes and drafts, by its own rules."""
    size = load.sizes[ACTOR]
    has_tower = size.tower and not draft[f"{OPTIONS}.language_model_only"]
    return size.is_tested and not (has_tower or (size.delta and any(draft[key] for key in STATE_KEYS)))


def _cached_tokens(draft: Draft, size: ModelSize) -> int:
    """A server's KV cache tokens with every response at its limit. With prefix caching it holds each prompt once."""
    samples = samples_per_server(draft)
    prompts = min(samples, draft["data.train_batch_size"]) if draft[f"{ROLLOUT}.enable_prefix_caching"] else samples
    batches = draft[f"{FILTER}.max_inflight_gen_batches"] if draft[f"{FILTER}.enable"] else 1
    tokens = prompts * draft[length_key(draft, "prompt")] + samples * draft[length_key(draft, "response")]
    if size.delta:  # A sequence's states take blocks of the cache too, and its last block may be nearly empty.
        block = BLOCK_PADDING * size.state_tokens(draft[parallel.TP], bytes_of(draft[f"{ROLLOUT}.dtype"]))
        tokens += math.ceil(samples * block * size.layers / max(size.attention_layers, 1))
    return tokens * (batches or 1)


def start_beside_the_ranks(draft: Draft, resources: Resources, load: Load, env: Environment) -> None:
    """Give vLLM a fixed KV cache, so that it can start while the ranks load instead of measuring free memory."""
    is_there = load.gpu_bytes <= (resources.gpu_bytes or 0)  # `memory.gpu_gib` may be a guess.
    if not (has_quick_start(draft) and is_there) or draft.is_given(SHARE) or not _is_estimated_well(draft, load):
        return
    cache = cache_bytes(load, draft.__getitem__)
    if cache > 0 and loading_bytes(load, draft.__getitem__) <= AIMS[0] * load.gpu_bytes:
        draft.derive(CACHE, cache, "From the memory estimate, so that vLLM need not wait for the ranks to measure it.")
        env.offer({NO_BARRIER: "1"}, "tuned_path.quick_start")


def _is_estimated_well(draft: Draft, load: Load) -> bool:
    has_more = load.has_reward_model or draft[f"{ROLLOUT}.quantization"] or draft[f"{ROLLOUT}.mtp.enable"]
    is_colocated = draft["trainer.v1.trainer_mode"] != "separate_async"
    known = KNOWN_OPTIONS | (set() if draft.is_given(SPECULATIVE) else {"speculative_config"})
    known |= {"moe_backend"} if draft[MOE_BACKEND] == "triton" else set()  # `tuning_run` sets it.
    if has_more or not (_has_known_cache(draft, load) and is_colocated and set(draft[OPTIONS] or ()) <= known):
        return False
    tokens, value_bytes = draft[f"{ROLLOUT}.max_num_batched_tokens"], bytes_of(draft[f"{ROLLOUT}.dtype"])
    return (
        bool(tokens)
        and tokens * load.sizes[ACTOR].working_bytes(value_bytes, fused_experts=False) <= ROLLOUT_WORKING_BYTES
    )


def place_reward_model(draft: Draft, size: ModelSize | None, gpu_bytes: int | None) -> None:
    gpus = draft[f"{REWARD_MODEL}.n_gpus_per_node" if draft[f"{REWARD_MODEL}.enable_resource_pool"] else GPUS]
    nodes = draft[f"{REWARD_MODEL}.nnodes"] if draft[f"{REWARD_MODEL}.enable_resource_pool"] else draft.ranks // gpus
    splits = [tp for tp in divisors(gpus * nodes) if not size or size.heads_split(tp)]
    weights = size.parameters(with_head=False) * bytes_of(draft[f"{REWARD_MODEL}.rollout.dtype"]) if size else 0
    least = next((tp for tp in splits if not gpu_bytes or weights / tp <= MAX_WEIGHTS * gpu_bytes), splits[-1])
    if size or draft[TP] not in splits:
        draft.derive(TP, least, "The fewest GPUs for one copy of the reward model.")
    if draft[TP] not in splits:
        heads = f", and {size.heads} heads" if size else ""
        message = f"The reward model asks for {draft[TP]} GPUs, and has {gpus * nodes}{heads}."
        draft.reject(message, TP, suggest={TP: least})
    if size and gpu_bytes and draft["memory.check"]:
        _fit_share(draft, size, weights // draft[TP], gpu_bytes)


def _fit_share(draft: Draft, size: ModelSize, weights: int, gpu_bytes: int) -> None:
    engine = draft[f"{REWARD_MODEL}.rollout"]
    token_bytes, context = size.cache_bytes(draft[TP], bytes_of(engine.dtype)), engine.max_model_len or size.positions
    least = weights + ROLLOUT_WORKING_BYTES + token_bytes * (context or 0)
    ample = MARGIN * (least + token_bytes * CACHED_STEPS * (engine.max_num_batched_tokens or 0))
    share = min(math.ceil(20 * ample / gpu_bytes) / 20, MAX_SHARE)
    # Without a derived context it may be a model that generates text, which needs more cache.
    if engine.max_model_len and not draft[f"{REWARD_MODEL}.enable_resource_pool"]:
        draft.derive(REWARD_MODEL_SHARE, share, "The reward model's weights and a small KV cache.")
    if draft[REWARD_MODEL_SHARE] * gpu_bytes < least:
        message = f"By the estimate, the reward model needs {least / GIB:.0f} GiB of a GPU, more than its share."
        draft.reject(message, REWARD_MODEL_SHARE, TP, suggest={REWARD_MODEL_SHARE: share})
