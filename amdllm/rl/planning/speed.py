"""Plan the tuned path: which parts the installed versions allow, and what two of them derive for vLLM."""

import math

from amdllm.core.config.workarounds import version_is_in
from amdllm.core.planning.draft import ACTOR, REWARD_MODEL, ROLLOUT, VLLM_OPTIONS, Draft
from amdllm.core.planning.environment import Environment
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import warning
from amdllm.data.survey import SINGLE_TURN
from amdllm.models.plan import length_key
from amdllm.models.size import ModelSize
from amdllm.patches.registry import declared
from amdllm.patches.vllm import UPDATE_FROM_OUTPUT
from amdllm.rl.config import wanted_parts
from amdllm.rl.planning.batches import BATCH, SAMPLES
from amdllm.rl.planning.parallel import TP

KEEP_COMPILED, FINAL_ONLY = "AMDLLM_VLLM_COMPILE_CACHE", "AMDLLM_VLLM_FINAL_ONLY"
NO_BARRIER = "AMDLLM_VLLM_NO_BARRIER"  # vLLM need not wait for the ranks to load their models.
PACKED_SYNC_BYTES = "AMDLLM_PACKED_SYNC_BYTES"
EXECUTOR = f"{ROLLOUT}.engine_kwargs.vllm.distributed_executor_backend"
SCHEDULER = f"{ROLLOUT}.engine_kwargs.vllm.scheduler_cls"
OWN_SCHEDULER = "amdllm.rl.fast.vllm_scheduler.make_scheduler"
SEQUENCES, GRAPHS = f"{ROLLOUT}.max_num_seqs", f"{ROLLOUT}.cudagraph_capture_sizes"
STATE_CACHE_OPTIONS = ("mamba_block_size", "mamba_cache_mode", "prefix_match_unit")
# Up to 512 they are among vLLM's own sizes, for which GEMMs are tuned.
GRAPH_SIZES = (1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, 1025, 64))


def turn_off_untested_parts(draft: Draft, resources: Resources) -> None:
    """Turn off each part that needs a speed patch of an untested version, unless the user has set its key to true."""
    engines = [draft[f"{ROLLOUT}.name"], draft[f"{REWARD_MODEL}.enable"] and draft[f"{REWARD_MODEL}.rollout.name"]]
    optional = {part for part in wanted_parts(draft["tuned_path"]) if not draft.is_given(f"tuned_path.{part}")}
    untested = [
        (patch, f"{patch.package} {version}")
        for patch in declared()
        if optional.intersection(patch.speeds_up) and (patch.package != "vllm" or "vllm" in engines)
        for node in resources.nodes
        if (version := node.versions.get(patch.package)) and not version_is_in(version, patch.tested_versions)
    ]
    if not untested:
        return
    found = ", ".join(dict.fromkeys(installed for _, installed in untested))
    keys = sorted({f"tuned_path.{part}" for patch, _ in untested for part in optional.intersection(patch.speeds_up)})
    for key in keys:
        draft.derive(key, False, "Its patches are not tested on the installed versions.")
    tested = " ".join(dict.fromkeys(f"'{patch.requirement}'" for patch, _ in untested))
    message = f"amdllm's speed patches are not tested on {found}, so these parts of the tuned path are off."
    draft.problems.append(warning(message, *keys, fix=f"install {tested}, or set a key to true to try its part anyway"))


def samples_per_server(draft: Draft) -> int:
    """The number of responses that one rollout server generates in a step."""
    return math.ceil(draft[BATCH] * draft[SAMPLES] / max(draft.ranks // draft[TP], 1))


def has_quick_start(draft: Draft) -> bool:
    return draft[f"{ROLLOUT}.name"] == "vllm" and "quick_start" in wanted_parts(draft["tuned_path"])


def has_quick_sync_steps(draft: Draft) -> bool:
    """Whether quick steps are on and synchronous, so that vLLM ends every response before the update begins."""
    is_plain = draft[f"{ROLLOUT}.name"] == "vllm" and draft["trainer.v1.trainer_mode"] == "sync"
    return is_plain and "quick_steps" in wanted_parts(draft["tuned_path"])


def plan_outputs(draft: Draft, resources: Resources, env: Environment) -> None:
    """Have vLLM send only final outputs, unless rollouts pause: verl 0.9.1 then waits for each first output."""
    if not has_quick_sync_steps(draft):
        return
    env.offer({FINAL_ONLY: "1"}, "tuned_path.quick_steps")
    if version_is_in(resources.nodes[0].versions.get("vllm"), UPDATE_FROM_OUTPUT.tested_versions):
        draft.derive(SCHEDULER, OWN_SCHEDULER, "vLLM's scheduler, with less to do for each token.")


def plan_weight_sync(draft: Draft, env: Environment) -> None:
    """Send each layer's experts packed if they fit in verl's bucket, unless they are quantised on the way."""
    engine = f"{ROLLOUT}.checkpoint_engine"
    quantisers = f"{ROLLOUT}.quantization", f"{VLLM_OPTIONS}.quantization", f"{ACTOR}.fsdp_config.qat.enable"
    is_plain = draft[f"{ROLLOUT}.name"] == "vllm" and draft[f"{engine}.backend"] == "naive" and not draft.lora_rank
    if is_plain and not any(draft[key] for key in quantisers) and "quick_steps" in wanted_parts(draft["tuned_path"]):
        bucket_bytes = draft[f"{engine}.update_weights_bucket_megabytes"] << 20
        env.offer({PACKED_SYNC_BYTES: str(bucket_bytes)}, "tuned_path.quick_steps")


def plan_decoding(draft: Draft) -> None:
    """Let a server decode its whole share of a step at once. A queued response ends late, and delays the step."""
    if not has_quick_sync_steps(draft) or draft.is_given(SEQUENCES):
        return
    sizes = [size for size in GRAPH_SIZES if size <= (draft[f"{ROLLOUT}.max_num_batched_tokens"] or size)]
    sequences = next((size for size in sizes if size >= samples_per_server(draft)), sizes[-1])
    if sequences <= draft[SEQUENCES]:
        return
    draft.derive(SEQUENCES, sequences, "A server decodes its whole share of a step at once.")
    has_own_graphs = draft[f"{ROLLOUT}.engine_kwargs.vllm.compilation_config"] or draft[f"{ROLLOUT}.enforce_eager"]
    if not has_own_graphs:
        draft.derive(GRAPHS, [size for size in sizes if size <= sequences], "vLLM's own graphs end at 512 sequences.")


def plan_prefix_caching(draft: Draft, size: ModelSize | None, agents: set[str]) -> None:
    """Turn prefix caching off for a hybrid model whose prompts cannot fill a KV block.

    vLLM reuses only whole blocks, and makes a hybrid's as large as a layer's recurrent state.
    """
    is_configured = any(draft[f"{VLLM_OPTIONS}.{option}"] for option in STATE_CACHE_OPTIONS)
    if is_configured or not (size and agents == {SINGLE_TURN} and has_quick_sync_steps(draft)):
        return
    if draft[length_key(draft, "prompt")] <= size.state_tokens(draft[TP], value_bytes=2):
        reason = "No prompt fills one of this hybrid's cache blocks, and saving its states takes time."
        draft.derive(f"{ROLLOUT}.enable_prefix_caching", False, reason)


def plan_quick_start(draft: Draft, env: Environment) -> None:
    """Derive the compile cache and the executor. Call this before verl's defaults hide the user's vLLM variables."""
    if not has_quick_start(draft):
        return
    if not {"VLLM_CACHE_ROOT", "VLLM_DISABLE_COMPILE_CACHE"} & env.variables.keys():
        env.offer({KEEP_COMPILED: "1"}, "tuned_path.quick_start")
    is_one_gpu = all(
        draft[f"{ROLLOUT}.{kind}_parallel_size"] == 1 for kind in ("tensor_model", "data", "pipeline_model")
    )
    if is_one_gpu and not draft[f"{ROLLOUT}.disaggregation.enabled"] and draft[EXECUTOR] is None:
        draft.derive(EXECUTOR, "uni", "vLLM's own choice for one GPU: one process fewer that has to import it.")
