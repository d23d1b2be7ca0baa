"""Leave vLLM awake through the whole step, where training does not need its memory."""

import math
from collections.abc import Callable

from amdllm.planning.draft import ACTOR, ROLLOUT, Draft
from amdllm.planning.lengths import BUDGET, length_key
from amdllm.planning.memory.estimate import SHARE, Load, rollout_bytes
from amdllm.planning.memory.search import EFFICIENT_TOKENS, Changes
from amdllm.planning.speed import has_quick_whole_steps, samples_of_a_server

SLEEPS = f"{ROLLOUT}.free_cache_engine"
MARGIN = 1.15
MOST_SHARE = 0.3


def staying_awake(draft: Draft, load: Load, asleep: Changes, search: Callable[[Changes], Changes | None]) -> Changes:
    """`asleep`, unless a KV cache for all of a step's answers costs no checkpointing, offload or efficient batch."""
    is_open = draft[SLEEPS] and not (draft.is_given(SLEEPS) or draft.is_given(SHARE))
    if not (is_open and has_quick_whole_steps(draft)):
        return asleep
    share = math.ceil(20 * MARGIN * rollout_bytes(load, draft.__getitem__, _cached_tokens(draft)) / load.gpu_bytes) / 20
    awake = search({SLEEPS: False, SHARE: share}) if share <= MOST_SHARE else None
    if not awake or awake[SHARE] < share:
        return asleep
    has_same_switches = all(awake[key] == value for key, value in asleep.items() if isinstance(value, bool))
    budget = BUDGET[ACTOR]
    is_efficient = budget not in asleep or awake[budget] >= min(asleep[budget], 2 * EFFICIENT_TOKENS)
    return awake if has_same_switches and is_efficient else asleep


def _cached_tokens(draft: Draft) -> int:
    """With every answer at its limit. Each server may meet each prompt, and holds it once."""
    samples = samples_of_a_server(draft)
    prompts = min(samples, draft["data.train_batch_size"]) if draft[f"{ROLLOUT}.enable_prefix_caching"] else samples
    return prompts * draft[length_key(draft, "prompt")] + samples * draft[length_key(draft, "response")]
