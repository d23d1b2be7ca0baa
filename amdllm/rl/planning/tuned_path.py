"""Which parts of the tuned path a job gets, and why not the others. Each worker still checks and times its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from amdllm.core.cache import cached_on_disk
from amdllm.core.child import ChildError, ChildProcess
from amdllm.core.hardware.node import package_version
from amdllm.core.planning.draft import ACTOR, MODEL, REFERENCE, ROLLOUT, VLLM_OPTIONS, Draft
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import error, warning
from amdllm.data.plan import DatasetPlan, agents_of
from amdllm.data.survey import SINGLE_TURN
from amdllm.environments.config import AGENT_NAME
from amdllm.models.families import family_of
from amdllm.models.size import ModelSize
from amdllm.rl.fast import shortcuts
from amdllm.rl.fast.decoding.settings import PARTS as DECODE_PARTS
from amdllm.rl.planning.lengths import sequence_shards
from amdllm.rl.planning.parallel import FSDP
from amdllm.tuned_path.support import Findings, Obstacles, obstacles_in, packs_images, with_dependents

MODELS = {ACTOR: MODEL, REFERENCE: MODEL, "critic": "critic.model"}
ON_GPUS = ("fused_layers", "fused_experts", "fused_optimizer")
ON_EVERY_ENGINE = ("enabled", "quick_start", "quick_steps", *DECODE_PARTS)
TRIED = ("packed_attention", "fused_head")


@dataclass(frozen=True)
class Verdict:
    on: bool
    reason: str


def plan_images(draft: Draft, size: ModelSize | None, datasets: Sequence[DatasetPlan]) -> None:
    """Refuse images that cannot be trained on, and keep others unpacked. Call this before planning the environment."""
    if not (size and size.tower):
        return
    with_media = [dataset.key for dataset in datasets if dataset.has_media]
    if family_of(size.family).is_text_only:
        if with_media:
            fix = "leave the images out, or use one of Qwen's vision-language models"
            draft.problems.append(error("This family can be trained only on text.", "model", *with_media, fix=fix))
    elif with_media and draft[f"{ROLLOUT}.name"] == "transformers":
        fix = "train on a GPU with vLLM, or leave the images out"
        draft.problems.append(error("On a CPU, the rollout cannot see images.", "platform", *with_media, fix=fix))
    elif not packs_images(size.config) and may_have_images(draft, datasets):
        key, reason = "tuned_path.packed_attention", "This model's images need a mask that packed attention lacks."
        draft.derive(key, False, reason)
        if draft[key] and draft["tuned_path.enabled"] and with_media:
            draft.reject(reason, key, suggest={key: False})


def may_have_images(draft: Draft, datasets: Sequence[DatasetPlan]) -> bool:
    """Rows that were not read may have some, and so may a tool's results."""
    if draft[f"{VLLM_OPTIONS}.language_model_only"]:
        return False
    has_tools = not agents_of(draft, datasets) <= {SINGLE_TURN, AGENT_NAME}
    return has_tools or not datasets or any(dataset.has_media or not dataset.is_known for dataset in datasets)


def check_delta_kernels(draft: Draft, resources: Resources, size: ModelSize | None) -> None:
    if size and size.delta and lacks_delta_kernels(resources) and draft[f"{ACTOR}.strategy"] in ("fsdp", "fsdp2"):
        message = "flash-linear-attention is missing, so the gated-delta layers will train on slow PyTorch code."
        draft.problems.append(warning(message, "model", fix="pip install fla-core, on every node"))


def lacks_delta_kernels(resources: Resources) -> bool:
    is_known = resources.platform != "cpu" and not resources.assumed
    return is_known and not all("fla" in node.versions for node in resources.nodes)


def model_obstacles(draft: Draft, role: str, size: ModelSize | None) -> Obstacles:
    """Why a role's model does not get a part: by the part's own key, by verl's keys, or by the model itself."""
    model = MODELS[role]
    by_keys = {
        "packed_attention": first_set(draft, f"{model}.override_config.attn_implementation"),
        "fused_layers": first_set(draft, f"{model}.use_liger"),
        "fused_experts": first_set(draft, f"{model}.use_liger", f"{model}.override_config._experts_implementation"),
        "fused_head": first_set(draft, f"{model}.use_fused_kernels", f"{ACTOR}.calculate_sum_pi_squared"),
        "shared_prompts": first_set(draft, f"{FSDP[role]}.pad_to_length"),
    }
    if draft["distillation.enabled"] and "topk" in str(draft["distillation.distillation_loss.loss_mode"]):
        by_keys["fused_head"] = "top-k distillation needs the whole logits"
    if draft.lora_rank and "lm_head" in str(draft[f"{model}.target_modules"]):
        by_keys["fused_head"] = "the head has an adapter"
    if not draft[f"{model}.use_remove_padding"]:
        by_keys["packed_attention"] = f"{model}.use_remove_padding is off"
    if sequence_shards(draft, role) > 1:
        by_keys |= dict.fromkeys(TRIED, "it does not cover Ulysses sequence parallelism")
    found = {part: reason for part, reason in by_keys.items() if reason} | _switched_off(draft)
    if not size:
        return with_dependents(dict.fromkeys((*TRIED, "fused_experts"), "the model's config was not read") | found)
    is_open = not size.is_tested and not all(part in found for part in TRIED)
    tried = _tried(size, bool(draft[f"{model}.trust_remote_code"])) if is_open else {}
    return with_dependents(tried | obstacles_in(size) | found)


def verdicts(draft: Draft, resources: Resources, size: ModelSize | None, in_rollout: Obstacles) -> dict[str, Verdict]:
    """For the policy, once every other setting is derived. `in_rollout` rules out parts of the decode step."""
    parts = [part for part in draft["tuned_path"] if part != "enabled"]
    off = dict.fromkeys(ON_GPUS, "it needs a GPU") if resources.platform == "cpu" else {}
    if (strategy := draft[f"{ACTOR}.strategy"]) in ("fsdp", "fsdp2"):
        off |= _step_obstacles(draft) | model_obstacles(draft, ACTOR, size)
    else:
        off |= {part: f"it is for FSDP, not {strategy}" for part in parts if part not in ON_EVERY_ENGINE}
    off |= in_rollout | _switched_off(draft)
    how = "its family is tested" if size and size.is_tested else "a narrow copy of the model passed its trial"
    of_model = dict.fromkeys((*TRIED, "fused_layers", "fused_experts", "shared_prompts"), how)
    return {
        part: Verdict(part not in off, off.get(part) or of_model.get(part, "no setting rules it out")) for part in parts
    }


def describe(verdicts: Mapping[str, Verdict]) -> str:
    by_reason: dict[str, list[str]] = {}
    for part, verdict in verdicts.items():
        if not verdict.on:
            by_reason.setdefault(verdict.reason, []).append(part)
    count = sum(verdict.on for verdict in verdicts.values())
    if not count and len(by_reason) == 1:
        return f"off, as {next(iter(by_reason))}"
    off = "; ".join(f"{', '.join(parts)} ({reason})" for reason, parts in by_reason.items())
    return f"{count} of {len(verdicts)} parts" + (f". Off: {off}" if off else "")


def _switched_off(draft: Draft) -> Obstacles:
    derived = {entry.key: entry.reason[0].lower() + entry.reason[1:].rstrip(".") for entry in draft.derived()}
    keys = {part: f"tuned_path.{part if draft['tuned_path.enabled'] else 'enabled'}" for part in draft["tuned_path"]}
    return {part: derived.get(key, f"{key} is false") for part, key in keys.items() if not draft[key]}


def _step_obstacles(draft: Draft) -> Obstacles:
    actor, optimizer = draft[ACTOR], draft[f"{ACTOR}.optim"]
    is_adamw = (optimizer.optimizer_impl, optimizer.optimizer) == ("torch.optim", "AdamW")
    is_chosen = {"fused", "foreach"} & set(optimizer.override_optimizer_config or ())
    keeps_order = "Ulysses sequence parallelism keeps verl's batches" * (sequence_shards(draft, ACTOR) > 1)
    offload = f"{FSDP[REFERENCE]}.param_offload"
    found = {
        "fused_optimizer": first_set(draft, f"{FSDP[ACTOR]}.offload_policy")
        or "the optimizer is not PyTorch's default AdamW" * bool(is_chosen or not is_adamw),
        "skip_zero_gradients": keeps_order
        or "the loss has more terms than the advantage's" * (not shortcuts.follows_advantage_alone(actor)),
        "reuse_log_probs": keeps_order
        or first_set(draft, f"{ACTOR}.shuffle")
        or "the old log-probabilities have other uses" * (not shortcuts.can_reuse_log_probs(draft.config)),
        "resident_reference": "there is no reference model" * (not draft.has_reference or bool(draft.lora_rank))
        or "it is not known to fit beside the policy" * bool(draft[offload] and not draft.is_given(offload))
        or first_set(draft, offload),
    }
    return {part: reason for part, reason in found.items() if reason}


def first_set(draft: Draft, *keys: str) -> str:
    return next((f"{key} is set" for key in keys if draft[key]), "")


def _tried(size: ModelSize, trusts_code: bool) -> Obstacles:
    """Run the workers' trial ahead of them, in a child process. A model's own code is left to the workers."""
    if trusts_code and "auto_map" in size.config:
        return dict.fromkeys(TRIED, "the model brings its own code, which each worker tries at its start")
    subject = "planned trial", size.config, package_version("transformers")
    try:
        return cached_on_disk(subject, partial(_in_a_child, size)).obstacles
    except ChildError as cause:
        return dict.fromkeys(TRIED, f"the model could not be tried here, so each worker tries it ({cause})")


def _in_a_child(size: ModelSize) -> Findings:
    return ChildProcess().call("amdllm.tuned_path.trial:try_parts_of", dict(size.config))
