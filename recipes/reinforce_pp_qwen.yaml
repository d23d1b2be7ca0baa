# REINFORCE++ on GSM8K, with one update a step.
defaults: [grpo_qwen, modes/reinforce_pp]
actor_rollout_ref:
  actor:
    optim: {lr: 3.0e-6}
    ppo_mini_batch_size: 1024
  rollout:
    n: 8
