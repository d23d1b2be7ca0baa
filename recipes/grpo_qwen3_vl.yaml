# GRPO on Geometry3K, whose problems each have a diagram.
defaults: [grpo_qwen]
model: Qwen/Qwen3-VL-8B-Instruct
scoring:
  scorer: math
data:
  train_files: hiyouga/geometry3k:train
  val_files: hiyouga/geometry3k:test
  train_batch_size: 512
  max_prompt_length: 1024
  filter_overlong_prompts: true
  max_response_length: 2048
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 128
    kl_loss_coef: 0.01
trainer:
  total_epochs: 15
