"""The models beside the policy: a reward model, the teachers of distillation, and a LoRA adapter."""

import math
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf

from amdllm.core.config.workarounds import load_workarounds, version_is_in
from amdllm.core.planning.draft import ACTOR, CRITIC_PATH, MODEL, POLICY_PATH, REWARD_MODEL, ROLLOUT, Draft
from amdllm.core.planning.resources import Reach, Resources
from amdllm.core.problems import error, warning
from amdllm.models.chat import Chat
from amdllm.models.plan import ModelNotFoundError, chat_of, lacks_template, read_model
from amdllm.models.size import ModelSize, first_value, text_sections
from amdllm.models.tokenizer import BrokenTokenizerError, FileTokenizer
from amdllm.rewards.dry_run import KEY, OUR_MODULES
from amdllm.rewards.scorer import BY_MODEL, Scorer
from amdllm.rl.planning.lengths import longest_sequence

# The reward model
SWITCH, PATH, POOL = f"{REWARD_MODEL}.enable", f"{REWARD_MODEL}.model_path", f"{REWARD_MODEL}.enable_resource_pool"
ENGINE, CONTEXT = f"{REWARD_MODEL}.rollout.name", f"{REWARD_MODEL}.rollout.max_model_len"
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
TOKENIZER_MARGIN = 2  # Its tokenizer and its template are not the policy's.
# Distillation
TEACHERS, DEFAULT = "distillation.teacher_models", "teacher_model"
TEACHERS_POOL = ("distillation.nnodes", "distillation.n_gpus_per_node")
PARALLEL_SIZES = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")
# LoRA
FSDP_KEYS = {"rank": f"{MODEL}.lora_rank", "alpha": f"{MODEL}.lora_alpha"}
MEGATRON_KEYS = {"rank": f"{MODEL}.lora.rank", "alpha": f"{MODEL}.lora.alpha"}
MERGE = f"{MODEL}.lora.merge"
LAYERED, LOAD_FORMAT = f"{ROLLOUT}.layered_summon", f"{ROLLOUT}.load_format"
MAX_RANK = 512  # vLLM's.


def follow_scorer(draft: Draft) -> None:
    named = draft[KEY]
    if BY_MODEL in (list(named) if OmegaConf.is_config(named) else [named]) and not draft[SWITCH]:
        draft.derive(SWITCH, True, f"{KEY} names it.")
        if not draft[SWITCH]:
            draft.reject("The scorer names the reward model, which is off.", SWITCH, KEY, suggest={SWITCH: True})


def check_trainable(draft: Draft, sizes: dict[str, ModelSize]) -> None:
    """verl's FSDP engine casts a quantised checkpoint's weights without their scales, and vLLM expects them back."""
    for role, key in ((ACTOR, POLICY_PATH), ("critic", CRITIC_PATH)):
        stored = role in sizes and first_value(text_sections(sizes[role].config), "quantization_config")
        if stored and draft[f"{role}.strategy"] in ("fsdp", "fsdp2") and not draft[f"{ACTOR}.fsdp_config.qat.enable"]:
            method = stored.get("quant_method", "quantised") if isinstance(stored, dict) else "quantised"
            named_by = key if draft.is_given(key) else "model"
            message = f"{draft[key]} has {method} weights, which verl cannot train with FSDP."
            draft.problems.append(error(message, named_by, fix=f"{named_by}= the same model in bfloat16"))


def check_serving(draft: Draft, resources: Resources) -> None:
    if not draft[SWITCH]:
        return
    if not draft[PATH]:
        draft.problems.append(error("The reward model is on, and none is named.", PATH, fix=f"{PATH}=RUN_OR_MODEL"))
    on_cpu = resources.platform == "cpu"
    if on_cpu != (draft[ENGINE] == "transformers"):
        message = "On a CPU only transformers can score." if on_cpu else "transformers scores on CPUs only."
        draft.reject(message, ENGINE, suggest={ENGINE: "transformers" if on_cpu else "vllm"})
    if draft[POOL] and on_cpu:
        draft.reject("A pool of its own needs GPUs.", POOL, suggest={POOL: False})
    elif draft[POOL] and draft[key := f"{REWARD_MODEL}.nnodes"] < 1:
        draft.reject("The reward model's own pool has no nodes.", key, suggest={POOL: False})


def read_reward_model(draft: Draft, scorer: Scorer | None, reach: Reach) -> ModelSize | None:
    """Check the reward model and return its size. Where the user's function calls it, any kind of model will do."""
    if not (draft[SWITCH] and draft[PATH]):
        return None
    is_asked = scorer is None or scorer.asks_model
    if scorer and not is_asked and "custom" in scorer.weights:
        _check_own_calls(draft, scorer)
    config, size = read_model(draft, PATH, reach)
    if is_asked and config:
        _check_head(draft, config)
        if lacks_template(draft[PATH]):
            message = f"{draft[PATH]} has no chat template, which verl needs to show it a prompt and its response."
            draft.problems.append(error(message, PATH, fix="put a chat_template.jinja into a copy of its folder"))
    if size and size.positions:
        _check_context(draft, size.positions, is_asked)
    return size


def _check_own_calls(draft: Draft, scorer: Scorer) -> None:
    if str(scorer.path).startswith(OUR_MODULES):
        draft.reject("The recipe's function would never ask the reward model.", SWITCH, KEY, suggest={KEY: BY_MODEL})
    elif draft[ENGINE] == "transformers":
        message = "On a CPU the reward model has no server for your function to call, and nothing else asks it."
        draft.reject(message, SWITCH, KEY, suggest={KEY: {BY_MODEL: 1} | scorer.weights})


def _check_head(draft: Draft, config: dict[str, Any]) -> None:
    architecture = next(iter(config.get("architectures") or ()), "")
    if architecture.endswith(GENERATORS):
        message = f"{draft[PATH]} is a {architecture}, which writes text and gives no score."
        draft.problems.append(error(message, PATH, fix=f"{PATH}= a run of `amdllm reward_model`, or a classifier"))
    elif len(labels := config.get("id2label") or {}) > 1:
        last = labels.get(str(len(labels) - 1))
        message = f"{draft[PATH]} has {len(labels)} labels, and the reward is the logit of the last, '{last}'."
        draft.problems.append(warning(message, PATH, fix="none, if that label means a good response"))


def _check_context(draft: Draft, positions: int, is_asked: bool) -> None:
    if (draft[CONTEXT] or 0) > positions:
        draft.reject(f"The reward model has only {positions} positions.", CONTEXT, suggest={CONTEXT: positions})
    if not is_asked:
        return
    longest = longest_sequence(draft)
    enough = min(positions, 1024 * math.ceil(TOKENIZER_MARGIN * longest / 1024))
    draft.derive(CONTEXT, enough, "Enough for a prompt and its response, which the KV cache must hold.")
    if (context := draft[CONTEXT] or positions) < longest:
        message = f"The reward model reads {context} tokens, and a chat may have {longest}. A longer one gets no score."
        fix = f"lower data.max_response_length{f', or raise {CONTEXT}' if context < positions else ''}"
        draft.problems.append(warning(message, PATH, CONTEXT, fix=fix))


def check_teachers(draft: Draft, student: Chat | None, reach: Reach) -> None:
    if not draft["distillation.enabled"]:
        return
    others = [name for name in draft[TEACHERS] if name != DEFAULT]  # With any, verl drops the default entry.
    for name in others or [DEFAULT]:
        if not draft[key := f"{TEACHERS}.{name}.model_path"]:
            draft.problems.append(error("Distillation is on, and no teacher is named.", key, fix=f"{key}=ID_OR_DIR"))
        elif read_model(draft, key, reach)[0] and student and draft[key] != draft[POLICY_PATH]:
            _check_vocabulary(draft, key, student)
    if not others:
        _check_pool(draft, [f"{TEACHERS}.{DEFAULT}.inference.{size}" for size in PARALLEL_SIZES])


def _check_vocabulary(draft: Draft, key: str, student: Chat) -> None:
    """Compare the tokenizers, since the models of one family pad `vocab_size` differently."""
    with suppress(ModelNotFoundError, BrokenTokenizerError, OSError, ValueError, LookupError):
        own, teachers = student.tokenizer, chat_of(draft[key], None, {}).tokenizer
        if (
            isinstance(own, FileTokenizer)
            and isinstance(teachers, FileTokenizer)
            and own.vocabulary != teachers.vocabulary
        ):
            message = f"{draft[key]} has another vocabulary than the student, and would read its tokens as other text."
            draft.problems.append(error(message, key, "model", fix="use a teacher with the student's tokenizer"))


def _check_pool(draft: Draft, sizes: list[str]) -> None:
    gpus, replica = math.prod(draft[key] for key in TEACHERS_POOL), math.prod(draft[key] or 1 for key in sizes)
    if gpus % replica:
        suggest = {key: 1 for key in sizes[1:] if (draft[key] or 1) > 1} | {sizes[0]: math.gcd(gpus, draft[sizes[0]])}
        draft.reject(
            f"The teacher's {gpus} GPUs do not divide into replicas of {replica}.",
            *TEACHERS_POOL,
            sizes[0],
            suggest=suggest,
        )


def check_adapter(draft: Draft, resources: Resources) -> None:
    _check_keys(draft)
    if not draft.lora_rank or draft[MERGE]:
        return
    if (reason := _why_only_merged(draft, resources)) and draft.is_given(MERGE):
        draft.reject(reason, MERGE, suggest={MERGE: True})
    elif reason:
        draft.derive(MERGE, True, reason)
    elif draft.lora_rank > MAX_RANK and draft[f"{ROLLOUT}.name"] == "vllm":
        message = f"vLLM takes adapters up to rank {MAX_RANK}, so one of {draft.lora_rank} must be merged."
        draft.reject(message, FSDP_KEYS["rank"], suggest={MERGE: True})
    elif draft[LAYERED] and draft[FSDP_KEYS["rank"]] and "dummy" in draft[LOAD_FORMAT]:
        message = "Gathering by layers sends only the adapter, so the rollout must load the model by itself."
        draft.reject(message, LAYERED, LOAD_FORMAT, suggest={LOAD_FORMAT: "safetensors"})


def settle_gathering(draft: Draft) -> None:
    """Turn layered_summon off on one rank. verl would fall back to gathering on the host, which FSDP1 then refuses."""
    if draft.lora_rank and not draft[MERGE] and draft.ranks == 1 and draft[f"{ACTOR}.strategy"] == "fsdp":
        draft.replace(LAYERED, False, "One GPU has nothing to gather, and verl fails there when FSDP1 tries.")


def _why_only_merged(draft: Draft, resources: Resources) -> str | None:
    if resources.platform == "cpu":
        return "On a CPU the rollout takes only an adapter that is merged."
    if draft[f"{ROLLOUT}.name"] == "sglang" and not draft.is_given(MERGE):
        return "verl's manual asks for a merged adapter with SGLang."
    if draft[f"{ACTOR}.strategy"] == "fsdp" and version_is_in(resources.nodes[0].versions.get("peft"), "==0.21.*"):
        return "Under FSDP1, peft 0.21 finds no adapter for verl to send. 0.20 and 0.22 do."
    for entry in load_workarounds():
        if entry.settings.get(MERGE) and entry.applies(draft.config, resources.nodes[0].versions, {}):
            return f"{entry.reason} (workarounds.{entry.name})"
    return None


def _check_keys(draft: Draft) -> None:
    strategy = draft[f"{ACTOR}.strategy"]
    read, unread = (MEGATRON_KEYS, FSDP_KEYS) if strategy == "megatron" else (FSDP_KEYS, MEGATRON_KEYS)
    if draft[read["rank"]] > 0:
        return
    if draft[unread["rank"]] > 0:
        message = f"With {strategy} the trainer reads only {read['rank']}, so it would train every weight."
        moved = {read[name]: draft[key] for name, key in unread.items() if draft.is_given(key)}
        draft.reject(message, unread["rank"], suggest={unread["rank"]: 0} | moved)
    elif draft[key := f"{MODEL}.lora_adapter_path"] and read is FSDP_KEYS:
        fix = f"set {read['rank']} to the r in its adapter_config.json"
        draft.problems.append(error("Without a rank, verl loads no adapter and trains every weight.", key, fix=fix))
