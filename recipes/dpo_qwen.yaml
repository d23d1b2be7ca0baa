# DPO of Qwen2.5-7B-Instruct, on UltraFeedback's pairs. Sized for 8 GPUs.
defaults: [reward_model_qwen]
fit:
  command: dpo
  args:
    learning_rate: 5.0e-7
