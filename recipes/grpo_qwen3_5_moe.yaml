# GRPO on GSM8K with a 35B hybrid mixture of experts, with its thinking mode off.
defaults: [grpo_qwen3_5]
model: Qwen/Qwen3.5-35B-A3B
