# GRPO on reasoning-gym's sums with a 135M model: on one GPU, or a much smaller batch on a CPU.
# The model gets about one in six right at first. With three terms it gets none, and so could not learn.
# `math` finds the result in any format, so a gain is one of accuracy. It needs: pip install reasoning-gym
defaults: [grpo_smollm]
scoring:
  scorer: math
data:
  train_files: reasoning-gym:chain_sum:size=4096:min_terms=2:max_terms=2:min_digits=2:max_digits=2
  val_files: reasoning-gym:chain_sum:size=256:min_terms=2:max_terms=2:min_digits=2:max_digits=2
  max_prompt_length: 96
