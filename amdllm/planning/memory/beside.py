"""Let vLLM take its memory while the ranks load their models. To measure its own room, it would have to wait."""

from amdllm.planning.draft import ACTOR, ROLLOUT, Draft
from amdllm.planning.environment import Environment
from amdllm.planning.memory.estimate import ROLLOUT_WORKING_BYTES, SHARE, Load, bytes_of, cache_bytes, loading_bytes
from amdllm.planning.memory.fixed_cache import CACHE, OPTIONS
from amdllm.planning.memory.search import AIMS
from amdllm.planning.site import Site
from amdllm.planning.speed import NO_HOLD, has_quick_start

# The estimate holds with these.
KNOWN_OPTIONS = {"distributed_executor_backend", "disable_custom_all_reduce", "scheduler_cls"}


def start_beside_the_ranks(draft: Draft, site: Site, load: Load, env: Environment) -> None:
    is_there = load.gpu_bytes <= (site.gpu_bytes or 0)  # `memory.gpu_gib` may be a guess.
    if not (has_quick_start(draft) and is_there) or draft.is_given(SHARE) or not _is_estimated_well(draft, load):
        return
    cache = cache_bytes(load, draft.__getitem__)
    if cache > 0 and loading_bytes(load, draft.__getitem__) <= AIMS[0] * load.gpu_bytes:
        draft.derive(CACHE, cache, "From the memory estimate, so that vLLM need not wait for the ranks to measure it.")
        env.offer({NO_HOLD: "1"}, "tuned_path.quick_start")


def _is_estimated_well(draft: Draft, load: Load) -> bool:
    has_more = load.has_judge or draft[f"{ROLLOUT}.quantization"] or draft[f"{ROLLOUT}.mtp.enable"]
    is_colocated = draft["trainer.v1.trainer_mode"] != "separate_async"
    if has_more or not (load.sizes[ACTOR].is_plain and is_colocated and set(draft[OPTIONS] or ()) <= KNOWN_OPTIONS):
        return False
    tokens, value_bytes = draft[f"{ROLLOUT}.max_num_batched_tokens"], bytes_of(draft[f"{ROLLOUT}.dtype"])
    return bool(tokens) and tokens * load.sizes[ACTOR].working_bytes(value_bytes) <= ROLLOUT_WORKING_BYTES
