"""The advantage and the loss: settings with which verl fails in the first step, or optimises something else."""

from amdllm.config.shipped import read_conf
from amdllm.planning.batches import SAMPLES
from amdllm.planning.draft import ACTOR, ROLLOUT, Draft
from amdllm.problems import error, nearest

ESTIMATOR = "algorithm.adv_estimator"
LOSS, CORRECTION = f"{ACTOR}.policy_loss", "algorithm.rollout_correction"
GROUP_ESTIMATORS = (
    "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg", "reinforce_plus_plus_baseline",
)  # fmt: skip
REJECTIONS = (
    "token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3", "seq_mean_k1", "seq_mean_k2",
    "seq_mean_k3", "seq_max_k2", "seq_max_k3",
)  # fmt: skip


def check_objective(draft: Draft) -> None:
    _check_estimator(draft)
    _check_loss(draft)
    _check_rejection(draft)
    _check_correction(draft)
    _advise_on_cut_sampling(draft)
    _check_length_penalty(draft)


def _check_estimator(draft: Draft) -> None:
    if unfed := read_conf("verl_keys.yaml")["unfed_estimators"].get(draft[ESTIMATOR]):
        message = f"verl's V1 trainer gives {draft[ESTIMATOR]} no {unfed['lacks']}, so the first step would fail."
        draft.reject(message, ESTIMATOR, mend={ESTIMATOR: unfed["nearest"]})
    if draft[ESTIMATOR] == "gae" and not draft.has_critic:
        draft.reject("GAE needs a critic's values.", ESTIMATOR, "critic.enable", mend={"critic.enable": True})
    only_distils = draft["distillation.enabled"] and not draft["distillation.distillation_loss.use_task_rewards"]
    if draft[ESTIMATOR] in GROUP_ESTIMATORS and draft[SAMPLES] < 2 and not only_distils:
        message = f"{draft[ESTIMATOR]} compares the answers to one prompt, and a single answer has no baseline."
        draft.reject(message, ESTIMATOR, SAMPLES, mend={SAMPLES: 8})
    if draft[key := "algorithm.use_pf_ppo"]:
        message = "verl's V1 trainer resamples only the advantages, which would then belong to other answers."
        draft.reject(message, key, mend={key: False})
    if draft[key := "trainer.critic_warmup"] > 1 and not draft.has_critic:
        message = f"There is no critic to warm up, so the first {draft[key] - 1} steps would train nothing."
        draft.reject(message, key, ESTIMATOR, mend={key: 0})


def _check_loss(draft: Draft) -> None:
    if draft[f"{LOSS}.loss_mode"] == "dro" and not draft[key := f"{LOSS}.dro_beta"]:
        draft.problems.append(error("The DRO loss has no default for its beta.", key, fix=f"set {key} above 0"))
    ratio = draft[key := f"{ACTOR}.clip_ratio"]
    bounds = [f"{key}_low", f"{key}_high"]
    if draft.is_given(key) and not any(map(draft.is_given, bounds)) and ratio != draft[bounds[0]]:
        message = f"verl clips by two other keys, which would stay at {draft[bounds[0]]}, so both get this value."
        draft.advise(message, key, mend=dict.fromkeys(bounds, ratio))
        for bound in bounds:
            draft.derive(bound, ratio, f"From {key}.")


def _check_rejection(draft: Draft) -> None:
    key, threshold = f"{CORRECTION}.rollout_rs", f"{CORRECTION}.rollout_rs_threshold"
    names = [name.strip() for name in str(draft[key] or "").split(",") if name.strip()]
    if unknown := [name for name in names if name not in REJECTIONS]:
        meant = ",".join(nearest(name, REJECTIONS) or REJECTIONS[0] for name in names)
        message = f"'{unknown[0]}' is not a value of {key}, which takes {'|'.join(REJECTIONS)}."
        draft.reject(message, key, mend={key: meant})
    if names and draft[threshold] is None:
        fix = f"set {threshold}: LOW_HIGH for a k1 rule, and otherwise one upper bound"
        draft.problems.append(error("Rejection sampling has no default threshold.", key, threshold, fix=fix))


def _check_correction(draft: Draft) -> None:
    bypass, mode = f"{CORRECTION}.bypass_mode", f"{LOSS}.loss_mode"
    asked = [key for key in (f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_rs") if draft[key]]
    if (asked or draft[bypass]) and not draft[key := f"{ROLLOUT}.calculate_log_probs"]:
        draft.reject("Rollout correction needs the rollout's own log-probabilities.", key, mend={key: True})
    is_reinforce = draft[f"{CORRECTION}.loss_type"] == "reinforce"
    if draft[bypass] and (asked or is_reinforce) and not draft[f"{LOSS}.rollout_correction"]:
        given = {key: draft[key] for key in sorted(draft.given) if key.startswith(f"{CORRECTION}.")}
        copies = {LOSS + key.removeprefix("algorithm"): value for key, value in given.items()}
        message = "In bypass mode the loss applies the correction, and verl's V1 trainer does not pass it on."
        draft.reject(message, bypass, *asked, mend={mode: "bypass_mode"} | copies)


def _advise_on_cut_sampling(draft: Draft) -> None:
    top_p, top_k = f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k"
    cuts = [top_p] * (draft[top_p] < 1) + [top_k] * (draft[top_k] > 0)
    if cuts and not draft[f"{CORRECTION}.rollout_is"] and not draft[f"{CORRECTION}.bypass_mode"]:
        message = "The rollout samples from a cut distribution, and the trainer takes it for the whole one."
        draft.advise(message, *cuts, mend={f"{CORRECTION}.rollout_is": "token"})


def _check_length_penalty(draft: Draft) -> None:
    section, manager = "reward.reward_kwargs", "reward.reward_manager.name"
    if not draft[switch := f"{section}.overlong_buffer_cfg.enable"]:
        return
    if draft[manager] == "naive":
        draft.reject("Only the dapo reward manager penalises long answers.", switch, manager, mend={manager: "dapo"})
    if draft[manager] == "dapo" and not draft[key := f"{section}.max_resp_len"]:
        message = "The penalty on long answers needs the length at which it is greatest."
        draft.reject(message, switch, key, mend={key: draft["data.max_response_length"]})
