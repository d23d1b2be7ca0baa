# The demo's task, learnt with a critic. Two updates a step let the critic keep up.
defaults: [grpo_tiny]
algorithm:
  adv_estimator: gae
actor_rollout_ref:
  actor:
    optim: {lr: 2.0e-3}
    ppo_mini_batch_size: 8
critic:
  optim: {lr: 1.0e-3}
  model:
    enable_gradient_checkpointing: false
