# GRPO on competition maths with Qwen3's thinking mode, validated on AIME 2024.
model: Qwen/Qwen3-8B
algorithm:
  adv_estimator: grpo
scoring:
  scorer: math
data:
  train_files: POLARIS-Project/Polaris-Dataset-53K
  val_files: HuggingFaceH4/aime_2024:train
  train_batch_size: 128
  max_prompt_length: 2048
  filter_overlong_prompts: true
  max_response_length: 16384
  apply_chat_template_kwargs: {enable_thinking: true}
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-6}
    ppo_mini_batch_size: 32
    clip_ratio_high: 0.28
  rollout:
    name: vllm
    n: 8
    # AIME has 30 problems, so each is sampled many times. Qwen3 repeats itself when it thinks greedily.
    val_kwargs: {do_sample: true, n: 16, temperature: 0.6, top_p: 0.95, top_k: 20}
trainer:
  test_freq: 20
  total_epochs: 1
