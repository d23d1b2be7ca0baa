# GSPO on GSM8K, with 4 updates a step.
defaults: [grpo_qwen, modes/gspo]
data:
  train_batch_size: 512
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 128
  rollout:
    n: 16
