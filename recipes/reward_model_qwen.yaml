# A reward model from Qwen2.5-7B-Instruct, on UltraFeedback's pairs. Sized for 8 GPUs.
model: Qwen/Qwen2.5-7B-Instruct
data:
  train_files: HuggingFaceH4/ultrafeedback_binarized:train_prefs
fit:
  command: reward_model
  batch_size: 128
  max_tokens: 4096
  held_out: 0.03
  args:
    per_device_train_batch_size: 4
    learning_rate: 5.0e-6
    lr_scheduler_type: cosine
    warmup_steps: 0.03
