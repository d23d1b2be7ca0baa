# GRPO on reasoning-gym's sums and differences with a 135M model: on one GPU, or a much smaller batch on a CPU.
# About one sampled response in six is right at first. With three terms none is, and so the model could not learn.
# `math` finds the result in any format, so a gain is one of accuracy. It needs: pip install reasoning-gym
defaults: [grpo_smollm]
scoring:
  scorer: math
data:
  train_files: reasoning-gym:chain_sum:size=4096:min_terms=2:max_terms=2:min_digits=2:max_digits=2
  val_files: reasoning-gym:chain_sum:size=512:min_terms=2:max_terms=2:min_digits=2:max_digits=2
  max_prompt_length: 96
  max_response_length: 64
actor_rollout_ref:
  actor:
    optim: {lr: 2.0e-5}
    ppo_max_token_len_per_gpu: ${cpu_or_gpu:2048,8192}
trainer:
  total_training_steps: ${cpu_or_gpu:2,60}
