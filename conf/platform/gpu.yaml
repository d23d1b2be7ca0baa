- reason: verl has no default rollout.
  settings:
    actor_rollout_ref.rollout.name: vllm
    reward.reward_model.rollout.name: vllm
- reason: verl's default of 2 needs an even number of GPUs.
  settings:
    actor_rollout_ref.rollout.tensor_model_parallel_size: ${gpus_up_to:2}
