"""Checks on algorithm settings that are valid one by one, but together fail late or optimise the wrong thing."""

from amdllm.core.config.shipped import read_conf
from amdllm.core.planning.draft import ACTOR, REWARD_MODEL, ROLLOUT, Draft
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import error, nearest
from amdllm.rl.planning.batches import SAMPLES

ESTIMATOR = "algorithm.adv_estimator"
LOSS, CORRECTION = f"{ACTOR}.policy_loss", "algorithm.rollout_correction"
GROUP_ESTIMATORS = (
    "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg", "reinforce_plus_plus_baseline",
)  # fmt: skip
REJECTIONS = (
    "token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3", "seq_mean_k1", "seq_mean_k2",
    "seq_mean_k3", "seq_max_k2", "seq_max_k3",
)  # fmt: skip


def check_sampling(draft: Draft) -> None:
    if draft[key := f"{ROLLOUT}.temperature"] == 0 and not _only_validates(draft):
        message = "At temperature 0 all responses to a prompt are the same, and the trainer divides by it."
        draft.reject(message, key, suggest={key: 1.0})
    samples, temperature = f"{ROLLOUT}.val_kwargs.do_sample", f"{ROLLOUT}.val_kwargs.temperature"
    if draft[samples] and draft[temperature] == 0 and not draft.is_given(temperature):
        message = "The validation temperature is 0, so validation is greedy although do_sample is on."
        draft.advise(message, samples, suggest={temperature: 1.0})
    sequences, tokens = f"{ROLLOUT}.max_num_seqs", f"{ROLLOUT}.max_num_batched_tokens"
    if draft[f"{ROLLOUT}.name"] == "vllm" and draft[tokens] and draft[tokens] < draft[sequences]:
        message = f"vLLM needs a token for each of its {draft[sequences]} sequences, and gets {draft[tokens]} a step."
        draft.reject(message, tokens, sequences, suggest={tokens: draft[sequences]})
    if draft["algorithm.filter_groups.enable"]:
        _check_group_filter(draft)


def check_trainer(draft: Draft) -> None:
    if not draft[key := "trainer.use_v1"]:
        draft.reject("amdllm runs verl's V1 trainer only.", key, suggest={key: True})
    if draft["trainer.val_only"] and not draft[key := "trainer.val_before_train"]:
        message = "verl stops after its first validation, so without one it would train."
        draft.reject(message, "trainer.val_only", key, suggest={key: True})
    names_a_step = "global_step_" in str(draft["trainer.resume_from_path"])
    if draft[key := "trainer.resume_mode"] == "resume_path" and not names_a_step:
        message = "To resume from a path, trainer.resume_from_path must name a global_step_N folder."
        draft.reject(message, key, "trainer.resume_from_path", suggest={key: "auto"})
    for role in (ACTOR, "critic") if draft.has_critic else (ACTOR,):
        if draft.job.stock[key := f"{role}.strategy"] == "fsdp" and draft[key] not in ("fsdp", "fsdp2"):
            message = f"These are FSDP's settings, so '{draft[key]}' cannot work. model_engine= selects an engine."
            draft.reject(message, key, suggest={key: "fsdp2"})
        if draft[key := f"{role}.checkpoint.async_save"] and draft[f"{role}.strategy"] in ("fsdp", "fsdp2"):
            message = "With FSDP, an asynchronous save never records its step, so a resume would start again from 0."
            draft.reject(message, key, suggest={key: False})
    if draft["distillation.enabled"] and draft[key := "distillation.nnodes"] < 1:
        draft.reject("The teacher needs GPUs of its own, and has no nodes.", key, suggest={key: 1})


def check_platform(draft: Draft, resources: Resources) -> None:
    if resources.platform != "cpu":
        if draft[key := f"{ROLLOUT}.name"] == "transformers":
            draft.reject("The transformers rollout runs on CPUs only.", key, suggest={key: "vllm"})
        return
    required = {f"{ACTOR}.strategy": "fsdp2", f"{ROLLOUT}.tensor_model_parallel_size": 1, "trainer.device": "cpu"}
    required |= {"critic.strategy": "fsdp2"} if draft.has_critic else {}
    for key, value in required.items():
        if draft[key] != value:
            draft.reject(f"On a CPU this must be {value}, not {draft[key]}.", key, suggest={key: value})
    if draft["distillation.enabled"] and "topk" in str(draft[key := "distillation.distillation_loss.loss_mode"]):
        draft.reject("verl's top-k distillation needs vLLM or SGLang.", key, suggest={key: "k1"})
    if draft[key := "trainer.v1.trainer_mode"] == "separate_async":
        draft.reject("A separate rollout pool needs GPUs.", key, suggest={key: "colocate_async"})


def check_separate_rollout(draft: Draft) -> None:
    if draft[mode := "trainer.v1.trainer_mode"] != "separate_async":
        return
    if draft[key := f"{ROLLOUT}.nnodes"] < 1:
        message = f"A separate rollout needs GPUs of its own, from {key} and {ROLLOUT}.n_gpus_per_node."
        draft.reject(message, mode, key, suggest={mode: "colocate_async"})
        return
    if draft[key := f"{ROLLOUT}.checkpoint_engine.backend"] == "naive":
        draft.reject("The naive engine sends weights only within a GPU.", mode, key, suggest={key: "nccl"})
    if draft[f"{REWARD_MODEL}.enable"] and not draft[key := f"{REWARD_MODEL}.enable_resource_pool"]:
        message = "A separate rollout never pauses, so a reward model cannot share its GPUs."
        draft.reject(message, mode, key, suggest={mode: "colocate_async"})


def _only_validates(draft: Draft) -> bool:
    return bool(draft["trainer.val_only"]) and not draft[f"{ROLLOUT}.val_kwargs.do_sample"]


def _check_group_filter(draft: Draft) -> None:
    switch = "algorithm.filter_groups.enable"
    if draft[f"{REWARD_MODEL}.enable"] and not draft[pool := f"{REWARD_MODEL}.enable_resource_pool"]:
        message = "Groups are filtered as they come, and a reward model that shares the GPUs scores only later."
        draft.reject(message, switch, pool, suggest={switch: False})
    elif not draft[key := "algorithm.filter_groups.metric"]:
        draft.reject("Group filtering needs a metric to filter by.", key, suggest={key: "acc"})


def check_objective(draft: Draft) -> None:
    _check_estimator(draft)
    _check_loss(draft)
    _check_rejection(draft)
    _check_correction(draft)
    _warn_of_truncated_sampling(draft)
    _check_length_penalty(draft)


def _check_estimator(draft: Draft) -> None:
    if unsupported := read_conf("verl_keys.yaml")["unfed_estimators"].get(draft[ESTIMATOR]):
        message = f"verl's V1 trainer gives {draft[ESTIMATOR]} no {unsupported['lacks']}, so the first step would fail."
        draft.reject(message, ESTIMATOR, suggest={ESTIMATOR: unsupported["nearest"]})
    if draft[ESTIMATOR] == "gae" and not draft.has_critic:
        draft.reject("GAE needs a critic's values.", ESTIMATOR, "critic.enable", suggest={"critic.enable": True})
    only_distils = draft["distillation.enabled"] and not draft["distillation.distillation_loss.use_task_rewards"]
    if draft[ESTIMATOR] in GROUP_ESTIMATORS and draft[SAMPLES] < 2 and not only_distils:
        message = f"{draft[ESTIMATOR]} compares the responses to one prompt, and a single response has no baseline."
        draft.reject(message, ESTIMATOR, SAMPLES, suggest={SAMPLES: 8})
    if draft[key := "algorithm.use_pf_ppo"]:
        message = "verl's V1 trainer resamples only the advantages, which would then belong to other responses."
        draft.reject(message, key, suggest={key: False})
    if draft[key := "trainer.critic_warmup"] > 1 and not draft.has_critic:
        message = f"There is no critic to warm up, so the first {draft[key] - 1} steps would train nothing."
        draft.reject(message, key, ESTIMATOR, suggest={key: 0})


def _check_loss(draft: Draft) -> None:
    if draft[f"{LOSS}.loss_mode"] == "dro" and not draft[key := f"{LOSS}.dro_beta"]:
        draft.problems.append(error("The DRO loss has no default for its beta.", key, fix=f"set {key} above 0"))
    ratio = draft[key := f"{ACTOR}.clip_ratio"]
    bounds = [f"{key}_low", f"{key}_high"]
    if draft.is_given(key) and not any(map(draft.is_given, bounds)) and ratio != draft[bounds[0]]:
        message = f"verl clips by two other keys, which would stay at {draft[bounds[0]]}, so both get this value."
        draft.advise(message, key, suggest=dict.fromkeys(bounds, ratio))
        for bound in bounds:
            draft.derive(bound, ratio, f"From {key}.")


def _check_rejection(draft: Draft) -> None:
    key, threshold = f"{CORRECTION}.rollout_rs", f"{CORRECTION}.rollout_rs_threshold"
    names = [name.strip() for name in str(draft[key] or "").split(",") if name.strip()]
    if unknown := [name for name in names if name not in REJECTIONS]:
        meant = ",".join(nearest(name, REJECTIONS) or REJECTIONS[0] for name in names)
        message = f"'{unknown[0]}' is not a value of {key}, which takes {'|'.join(REJECTIONS)}."
        draft.reject(message, key, suggest={key: meant})
    if names and draft[threshold] is None:
        fix = f"set {threshold}: LOW_HIGH for a k1 rule, and otherwise one upper bound"
        draft.problems.append(error("Rejection sampling has no default threshold.", key, threshold, fix=fix))


def _check_correction(draft: Draft) -> None:
    bypass, mode = f"{CORRECTION}.bypass_mode", f"{LOSS}.loss_mode"
    asked = [key for key in (f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_rs") if draft[key]]
    if (asked or draft[bypass]) and not draft[key := f"{ROLLOUT}.calculate_log_probs"]:
        draft.reject("Rollout correction needs the rollout's own log-probabilities.", key, suggest={key: True})
    is_reinforce = draft[f"{CORRECTION}.loss_type"] == "reinforce"
    if draft[bypass] and (asked or is_reinforce) and not draft[f"{LOSS}.rollout_correction"]:
        given = {key: draft[key] for key in sorted(draft.given) if key.startswith(f"{CORRECTION}.")}
        copies = {LOSS + key.removeprefix("algorithm"): value for key, value in given.items()}
        message = "In bypass mode the loss applies the correction, and verl's V1 trainer does not pass it on."
        draft.reject(message, bypass, *asked, suggest={mode: "bypass_mode"} | copies)


def _warn_of_truncated_sampling(draft: Draft) -> None:
    top_p, top_k = f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k"
    cuts = [top_p] * (draft[top_p] < 1) + [top_k] * (draft[top_k] > 0)
    if cuts and not draft[f"{CORRECTION}.rollout_is"] and not draft[f"{CORRECTION}.bypass_mode"]:
        message = "The rollout samples from a truncated distribution, but the trainer assumes the full one."
        draft.advise(message, *cuts, suggest={f"{CORRECTION}.rollout_is": "token"})


def _check_length_penalty(draft: Draft) -> None:
    section, manager = "reward.reward_kwargs", "reward.reward_manager.name"
    if not draft[switch := f"{section}.overlong_buffer_cfg.enable"]:
        return
    if draft[manager] == "naive":
        draft.reject(
            "Only the dapo reward manager penalises long responses.", switch, manager, suggest={manager: "dapo"}
        )
    if draft[manager] == "dapo" and not draft[key := f"{section}.max_resp_len"]:
        message = "The overlong penalty needs the response length at which it reaches its maximum."
        draft.reject(message, switch, key, suggest={key: draft["data.max_response_length"]})
