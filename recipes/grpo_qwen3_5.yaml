# GRPO on GSM8K with a hybrid of gated-delta and attention layers, with its thinking mode off.
defaults: [grpo_qwen]
model: Qwen/Qwen3.5-27B
data:
  train_batch_size: 256
  apply_chat_template_kwargs: {enable_thinking: false}
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64
