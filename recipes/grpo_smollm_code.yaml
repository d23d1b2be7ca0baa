# GRPO on one-line Python functions with a 135M model: on one GPU, or a much smaller batch on a CPU.
defaults: [grpo_smollm]
scoring:
  scorer: code
data:
  train_files: builtin:code-train
  val_files: builtin:code-test
  max_prompt_length: 96
  max_response_length: ${cpu_or_gpu:48,128}
