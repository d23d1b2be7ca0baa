"""Which shortcuts of the tuned path a config allows. The plan and the workers both ask."""

from typing import Any

# Each is a sum over samples of the advantage times something. clip_cov, kl_cov and geo_mean look at the micro-batch.
WEIGHTED_BY_ADVANTAGE = ("vanilla", "gspo", "sapo", "gpg", "cispo", "dppo_tv", "dppo_kl")


def is_sum_over_samples(actor: Any) -> bool:
    """Whether the loss is the same for any split into micro-batches. `actor` is the actor's config."""
    by_longest_response = actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None
    return actor.policy_loss.get("loss_mode", "vanilla") in WEIGHTED_BY_ADVANTAGE and not by_longest_response


def follows_advantage_alone(actor: Any) -> bool:
    """Whether a sample without advantage adds nothing to the loss, nor to the metric of `calculate_entropy`."""
    return is_sum_over_samples(actor) and not (actor.use_kl_loss or actor.entropy_coeff or actor.calculate_entropy)


def can_reuse_log_probs(config: Any) -> bool:
    """Whether the old log-probabilities are read only by the loss, once, under the weights that they describe."""
    algorithm, policy = config.algorithm, config.actor_rollout_ref
    correction = algorithm.get("rollout_correction") or {}
    others = (
        algorithm.use_kl_in_reward,
        "token_baseline" in str(algorithm.adv_estimator),
        any(correction.get(key) for key in ("bypass_mode", "rollout_is", "rollout_rs")),
        policy.actor.ppo_epochs > 1,
        policy.actor.get("calculate_sum_pi_squared"),
        policy.model.lora_adapter_path,  # Its own config may ask for dropout.
        config.trainer.v1.trainer_mode == "separate_async",  # That one scores with weights that it has put aside.
    )
    return not any(others)
