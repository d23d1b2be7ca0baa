# DAPO on GSM8K, with 16 updates a step.
defaults: [grpo_qwen, modes/dapo]
data:
  train_batch_size: 512
actor_rollout_ref:
  actor:
    optim: {lr_warmup_steps: 10}
    ppo_mini_batch_size: 32
  rollout:
    n: 12
