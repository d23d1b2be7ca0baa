"""AMD's GRPO overrides for Qwen2-7B on 8 MI300X, from the ROCm blog's posts on verl, less the model and the files."""

AMD_GRPO = """
    algorithm.adv_estimator=grpo algorithm.kl_ctrl.kl_coef=0.001
    data.train_batch_size=1024 data.max_prompt_length=512 data.max_response_length=1024
    A.model.use_remove_padding=True A.model.enable_gradient_checkpointing=True
    A.actor.optim.lr=1e-6 A.actor.ppo_mini_batch_size=256 A.actor.ppo_micro_batch_size_per_gpu=80
    A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.001 A.actor.kl_loss_type=low_var_kl
    A.actor.fsdp_config.param_offload=False A.actor.fsdp_config.optimizer_offload=False
    A.rollout.name=vllm A.rollout.n=5 A.rollout.tensor_model_parallel_size=2 A.rollout.gpu_memory_utilization=0.6
    A.rollout.log_prob_micro_batch_size_per_gpu=40
    A.ref.log_prob_micro_batch_size_per_gpu=40 A.ref.fsdp_config.param_offload=True
    trainer.critic_warmup=0 trainer.n_gpus_per_node=8 trainer.nnodes=1
    trainer.save_freq=-1 trainer.test_freq=10 trainer.total_epochs=50
""".replace("A.", "actor_rollout_ref.").split()
