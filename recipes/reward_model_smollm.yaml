# A reward model from SmolLM2-135M-Instruct, on UltraFeedback's pairs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: HuggingFaceH4/ultrafeedback_binarized:train_prefs
fit:
  command: reward_model
  batch_size: 32
  max_tokens: 2048
  args:
    per_device_train_batch_size: 4
    learning_rate: 5.0e-5
    lr_scheduler_type: cosine
    warmup_steps: 0.05
