# GRPO on MBPP, whose responses are run against each problem's asserts. The prompt shows the first, for the signature.
defaults: [grpo_qwen]
model: Qwen/Qwen2.5-7B-Instruct
scoring:
  scorer: code
prepare:
  prompt_template: |
    {{ text }} Give the code in one Python block. It should pass tests such as:
    {{ test_list[0] }}
data:
  train_files: google-research-datasets/mbpp:full:train
  val_files: google-research-datasets/mbpp:full:validation
  train_batch_size: 64
  filter_overlong_prompts: true
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 32
  rollout:
    n: 16
trainer:
  total_epochs: 20
