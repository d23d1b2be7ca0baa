# GRPO on reasoning-gym's greatest common divisors with a 135M model: on one GPU, or a much smaller batch on a CPU.
# The model gets about one in four right at first.
# `math` finds the result in any format, so a gain is one of accuracy. It needs: pip install reasoning-gym
defaults: [grpo_smollm]
scoring:
  scorer: math
data:
  train_files: reasoning-gym:gcd:size=4096:max_value=40
  val_files: reasoning-gym:gcd:size=512:max_value=40
  train_batch_size: ${cpu_or_gpu:2,32}
  max_prompt_length: 128
  max_response_length: 32
actor_rollout_ref:
  actor:
    optim: {lr: 4.0e-5}
    ppo_mini_batch_size: ${cpu_or_gpu:2,16}
    ppo_max_token_len_per_gpu: ${cpu_or_gpu:2048,4096}
