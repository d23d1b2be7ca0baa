# GRPO on a multi-turn environment: finding a number from hints.
defaults: [grpo_qwen]
model: Qwen/Qwen2.5-7B-Instruct
environment:
  path: pkg://amdllm.environments.examples
  name: GuessTheNumber
  max_turns: 8
  max_turn_tokens: 224
data:
  train_files: seeds:25600
  val_files: seeds:256
  train_batch_size: 256
  max_response_length: 2048
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64
  rollout:
    n: 8
trainer:
  total_epochs: 1
