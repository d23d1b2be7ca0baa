# GRPO on GSM8K with a calculator. Qwen2.5 has been taught to call tools, and their description lengthens each prompt.
defaults: [grpo_qwen, modes/calculator]
model: Qwen/Qwen2.5-7B-Instruct
data:
  max_prompt_length: 768
