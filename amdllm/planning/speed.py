"""What `tuned_path.quick_start` derives."""

from amdllm.config.tuned_path import wanted_parts
from amdllm.planning.draft import ROLLOUT, Draft
from amdllm.planning.environment import Environment

KEEP_COMPILED = "AMDLLM_VLLM_COMPILE_CACHE"
EXECUTOR = f"{ROLLOUT}.engine_kwargs.vllm.distributed_executor_backend"


def plan_quick_start(draft: Draft, env: Environment) -> None:
    """Before verl's variables are added, so that any of vLLM's are the user's."""
    if "quick_start" not in wanted_parts(draft["tuned_path"]) or draft[f"{ROLLOUT}.name"] != "vllm":
        return
    if not {"VLLM_CACHE_ROOT", "VLLM_DISABLE_COMPILE_CACHE"} & env.variables.keys():
        env.offer({KEEP_COMPILED: "1"}, "tuned_path.quick_start")
    is_one_gpu = all(
        draft[f"{ROLLOUT}.{kind}_parallel_size"] == 1 for kind in ("tensor_model", "data", "pipeline_model")
    )
    if is_one_gpu and not draft[f"{ROLLOUT}.disaggregation.enabled"] and draft[EXECUTOR] is None:
        draft.derive(EXECUTOR, "uni", "vLLM's own choice for one GPU: one process fewer that has to import it.")
