# GRPO on three of reasoning-gym's tasks, whose problems are generated. It needs: pip install reasoning-gym
defaults: [grpo_qwen]
model: Qwen/Qwen2.5-7B-Instruct
data:
  train_files:
    - reasoning-gym:countdown:size=4096
    - reasoning-gym:knights_knaves:size=4096:n_people=4
    - reasoning-gym:number_sorting:size=4096
  val_files:
    - reasoning-gym:countdown:size=128
    - reasoning-gym:knights_knaves:size=128:n_people=4
    - reasoning-gym:number_sorting:size=128
  train_batch_size: 256
  max_response_length: 2048
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64
  rollout:
    n: 8
trainer:
  total_epochs: 2
