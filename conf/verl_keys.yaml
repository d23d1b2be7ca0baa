# What verl 0.9's V1 trainer does with keys, where its own config does not tell. Tests compare this with its source.

# Old or misplaced names that parse and are never read, and where their values belong. A name covers all keys under it.
moved:
  custom_reward_function: reward.custom_reward_function
  sandbox_fusion: reward.sandbox_fusion
  reward_model.sandbox_fusion: reward.sandbox_fusion
  reward_model.num_workers: reward.num_workers
  reward_model.reward_manager: reward.reward_manager.name
  reward_model.reward_loop_source: reward.reward_manager.source
  reward_model.reward_loop_module_path: reward.reward_manager.module.path
  reward_model.reward_loop_class_name: reward.reward_manager.name
  reward_model.reward_kwargs: reward.reward_kwargs
  reward_model.enable: reward.reward_model.enable
  reward_model.enable_resource_pool: reward.reward_model.enable_resource_pool
  reward_model.n_gpus_per_node: reward.reward_model.n_gpus_per_node
  reward_model.nnodes: reward.reward_model.nnodes
  reward_model.model.path: reward.reward_model.model_path
  reward_model.rollout: reward.reward_model.rollout
  vllm: actor_rollout_ref.rollout.engine_kwargs.vllm  # As AMD's release notes write them.
  sglang: actor_rollout_ref.rollout.engine_kwargs.sglang
  actor_rollout_ref.actor.grad_clip: actor_rollout_ref.actor.optim.clip_grad
  actor_rollout_ref.actor.fsdp_config.dtype: actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype
  actor_rollout_ref.actor.fsdp_config.strategy: actor_rollout_ref.actor.strategy
  actor_rollout_ref.actor.use_fused_kernels: actor_rollout_ref.model.use_fused_kernels
  actor_rollout_ref.actor.use_remove_padding: actor_rollout_ref.model.use_remove_padding
  actor_rollout_ref.ref.fsdp_config.dtype: actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype
  critic.fsdp.dtype: critic.fsdp.mixed_precision.param_dtype
  critic.fsdp.strategy: critic.strategy
  critic.grad_clip: critic.optim.clip_grad
  critic.ppo_max_token_len_per_gpu: critic.ppo_infer_max_token_len_per_gpu
  critic.ulysses_sequence_parallel_size: critic.fsdp.ulysses_sequence_parallel_size
  critic.model.fsdp_config: critic.fsdp

# Keys that nothing reads, and that have no successor. Setting one would change the experiment if it worked.
dead:
  - actor_rollout_ref.actor.freeze_vision_tower
  - actor_rollout_ref.rollout.do_sample
  - actor_rollout_ref.rollout.over_sample_rate

# Keys that nothing reads, and whose absence does not change the experiment. Setting one gets a warning.
idle:
  - actor_rollout_ref.actor.use_prefix_grouper
  - actor_rollout_ref.hybrid_engine
  - actor_rollout_ref.model.tiled_mlp.enabled
  - actor_rollout_ref.nccl_timeout
  - actor_rollout_ref.rollout.multi_stage_wake_up
  - actor_rollout_ref.rollout.multi_turn.num_repeat_rollouts
  - critic.forward_max_token_len_per_gpu
  - critic.forward_micro_batch_size_per_gpu
  - data.return_raw_input_ids
  - reward_model.model.external_lib
  - reward_model.model.trust_remote_code
  - trainer.balance_batch
  - trainer.esi_redundant_time
  - trainer.ray_wait_register_center_timeout

# Advantage estimators that verl registers, but whose inputs its trainer does not supply.
unfed_estimators:
  remax: {lacks: greedy baseline, nearest: rloo}
  gdpo: {lacks: parts of the reward, nearest: grpo}
  optimal_token_baseline: {lacks: sum_pi_squared, nearest: opo}
  tir_optimal_token_baseline: {lacks: sum_pi_squared, nearest: opo}

# Keys that are read only when a switch is on.
switched:
  actor_rollout_ref.actor.kl_loss_coef: actor_rollout_ref.actor.use_kl_loss
  actor_rollout_ref.actor.kl_loss_type: actor_rollout_ref.actor.use_kl_loss
  algorithm.kl_ctrl: algorithm.use_kl_in_reward
  algorithm.kl_penalty: algorithm.use_kl_in_reward
  algorithm.filter_groups.metric: algorithm.filter_groups.enable
  algorithm.filter_groups.max_num_gen_batches: algorithm.filter_groups.enable
  reward.reward_model.model_path: reward.reward_model.enable

# Keys that are read, though neither verl's YAML nor its dataclasses declare them.
undeclared:
  - actor_rollout_ref.*.wrap_policy
  - actor_rollout_ref.actor.router_replay.mode  # Only verl 0.9.0 declares it.
  - actor_rollout_ref.model.lora
  - critic.*.wrap_policy
  - critic.model.lora
  - data.cache_dir
  - data.need_tools_kwargs
  - distillation.teacher_models
  - global_profiler.global_tool_config
  - ray_kwargs.ray_init
  - reward.custom_reward_function.reward_kwargs
  - reward.estimated_tokens_per_request
  - reward.max_concurrent
  - reward.max_rpm
  - reward.max_tpm
  - reward.reward_kwargs
  - reward.timeout
  - trainer.remove_previous_ckpt_in_save
  - trainer.rl_insight
  - trainer.wandb_proxy
  - transfer_queue.backend
  - "*.override_*_config"
  - "*.engine_kwargs"
