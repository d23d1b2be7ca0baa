# AMD's published PPO settings for DeepSeek 7B.
defaults: [ppo_qwen]
model: deepseek-ai/deepseek-llm-7b-chat
actor_rollout_ref:
  rollout:
    tensor_model_parallel_size: ${gpus_up_to:4}
