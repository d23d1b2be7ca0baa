# The demo: a random two-layer model learns the colours of four things. Nothing is downloaded.
model: builtin:tiny
platform: cpu
run:
  show_answers: 4
algorithm:
  adv_estimator: grpo
data:
  train_files: builtin:tiny-train
  val_files: builtin:tiny-test
  train_batch_size: 16
  max_prompt_length: 16
  max_response_length: 3
reward:
  custom_reward_function:
    path: pkg://amdllm.rewards.tiny
actor_rollout_ref:
  model:
    enable_gradient_checkpointing: false
  actor:
    optim: {lr: 3.0e-3}
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
  rollout:
    n: 8
    tensor_model_parallel_size: 1
trainer:
  total_training_steps: 20
  test_freq: 10
