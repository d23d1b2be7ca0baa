# AMD's published GRPO settings for DeepSeek 7B. Their log-probability batch of 110 divides no GPU's share of the
# samples, which verl 0.9 requires; on 8 GPUs it becomes 80.
defaults: [grpo_qwen]
model: deepseek-ai/deepseek-llm-7b-chat
actor_rollout_ref:
  rollout:
    gpu_memory_utilization: 0.4
    log_prob_micro_batch_size_per_gpu: ${micro_batch_up_to:110}
  ref:
    log_prob_micro_batch_size_per_gpu: ${micro_batch_up_to:110}
