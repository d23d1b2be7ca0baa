- reason: Without a GPU, transformers generates, one copy for each rank.
  settings:
    trainer.device: cpu
    actor_rollout_ref.rollout.name: transformers
    actor_rollout_ref.rollout.tensor_model_parallel_size: 1
- reason: Without a GPU, transformers scores, inside each reward worker.
  settings:
    reward.reward_model.rollout.name: transformers
- reason: FSDP1 needs an accelerator.
  settings:
    actor_rollout_ref.actor.strategy: fsdp2
    critic.strategy: fsdp2
- reason: Most CPUs emulate bfloat16.
  settings:
    actor_rollout_ref.rollout.dtype: float32
    reward.reward_model.rollout.dtype: float32
    actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype: fp32
    actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype: fp32
    critic.fsdp.mixed_precision.param_dtype: fp32
- reason: torch.compile needs a C++ compiler here, and takes longer than it saves.
  settings:
    actor_rollout_ref.actor.fsdp_config.use_torch_compile: false
    actor_rollout_ref.ref.fsdp_config.use_torch_compile: false
    critic.fsdp.use_torch_compile: false
