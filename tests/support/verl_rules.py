"""verl 0.9's constraints, as plain formulas: B for batches, P for parallelism, L for lengths."""

from math import lcm, prod


def _ranks_of_a_sequence(actor):
    if actor.strategy != "megatron":
        return actor.ulysses_sequence_parallel_size
    return prod(actor.megatron[f"{kind}_parallel_size"] for kind in ("tensor_model", "pipeline_model", "context"))


def broken_rules(config, model, rows):
    roles, data, trainer, critic = config.actor_rollout_ref, config.data, config.trainer, config.critic
    actor, rollout, ref = roles.actor, roles.rollout, roles.ref
    has_critic, has_ref = config.algorithm.adv_estimator == "gae", actor.use_kl_loss
    heads, kv_heads = model["num_attention_heads"], model["num_key_value_heads"]
    positions = model["max_position_embeddings"]

    gpus, batch, n = trainer.n_gpus_per_node, data.train_batch_size, rollout.n
    world, shards = gpus * trainer.nnodes, _ranks_of_a_sequence(actor)
    ranks, mini, critic_mini = max(world // shards, 1), actor.ppo_mini_batch_size, critic.ppo_mini_batch_size
    tp, dp = rollout.tensor_model_parallel_size, rollout.data_parallel_size
    replica, length = tp * dp, data.max_prompt_length + data.max_response_length
    fsdp_size, steps = actor.get("fsdp_config", {}).get("fsdp_size", -1), trainer.total_training_steps or 0
    passes = [rollout, *[ref] * has_ref]

    def splits(size):
        return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    rules = {
        "B5": mini * n % ranks == 0 and (not has_critic or critic_mini * n % world == 0),
        "B7": batch % lcm(mini, critic_mini if has_critic else 1) == 0,
        "B9": actor.use_dynamic_bsz == rollout.log_prob_use_dynamic_bsz,
        "B10": batch % (data.gen_batch_size or 1) == 0,
        "B12": rows >= batch,
        "B13": rows // batch * trainer.total_epochs >= steps,
        "B14": has_critic or n >= 2,
        "P1": world % replica == 0,
        "P2": replica % gpus == 0 or gpus % replica == 0,
        "P3": rollout.expert_parallel_size in (1, replica),
        "P4": rollout.pipeline_model_parallel_size == 1,
        "P5": dp == 1 or min(gpus, replica) % tp == 0,
        "P6": world % shards == 0 and splits(shards),
        "P7": shards == 1 or roles.model.use_remove_padding,
        "P8": not 0 <= fsdp_size < world or (world % fsdp_size == 0 and (fsdp_size, actor.strategy) != (1, "fsdp")),
        "P9": splits(tp),
        "L2": not has_critic or critic.get("ppo_infer_max_token_len_per_gpu", 32768) >= length,
        "L3": (rollout.max_model_len or positions) <= positions,
        "L4": length <= (rollout.max_model_len or positions),
    }
    if actor.use_dynamic_bsz:
        budgets = [actor.ppo_max_token_len_per_gpu, *(role.log_prob_max_token_len_per_gpu for role in passes)]
        rules["L1"] = min(budgets) * shards >= length
    else:
        sizes = [actor.ppo_micro_batch_size_per_gpu, *(role.log_prob_micro_batch_size_per_gpu for role in passes)]
        rules["B1"] = batch * n % world == 0
        rules["B4"] = all(sizes) and not actor.ppo_micro_batch_size
        rules["B6, B8"] = all(mini * n // ranks % (size or 1) == 0 for size in sizes)
    return [name for name, holds in rules.items() if not holds]
