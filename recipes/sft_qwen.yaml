# Qwen2.5-7B, the base model, learns to chat from UltraChat. Sized for 8 GPUs.
model: Qwen/Qwen2.5-7B
data:
  train_files: HuggingFaceH4/ultrachat_200k:train_sft
fit:
  command: sft
  batch_size: 128
  max_tokens: 4096
  held_out: 0.01
  args:
    per_device_train_batch_size: 4
    learning_rate: 1.0e-5
    lr_scheduler_type: cosine
    warmup_steps: 0.03
