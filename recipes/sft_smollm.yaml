# SmolLM2-135M, the base model, learns GSM8K's worked solutions. It takes the chat template of its instruct version.
model: HuggingFaceTB/SmolLM2-135M
data:
  train_files: builtin:gsm8k-train
fit:
  command: sft
  chat_template: HuggingFaceTB/SmolLM2-135M-Instruct
  batch_size: 32
  max_tokens: 1024
  args:
    learning_rate: 3.0e-4
    lr_scheduler_type: cosine
    warmup_steps: 0.05
    num_train_epochs: 2
