# PPO on GSM8K, with the settings that AMD published for 8 MI300X.
model: Qwen/Qwen2-7B-Instruct
algorithm:
  adv_estimator: gae
data:
  train_files: builtin:gsm8k-train
  val_files: builtin:gsm8k-test
  train_batch_size: 1024
  max_prompt_length: 1024
  max_response_length: 512
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-6}
    ppo_mini_batch_size: 256
    ppo_micro_batch_size_per_gpu: ${micro_batch_up_to:16}
  rollout:
    name: vllm
    tensor_model_parallel_size: ${gpus_up_to:2}
    gpu_memory_utilization: 0.4
    log_prob_micro_batch_size_per_gpu: ${micro_batch_up_to:32}
  ref:
    log_prob_micro_batch_size_per_gpu: ${micro_batch_up_to:32}
    fsdp_config: {param_offload: true}
critic:
  optim: {lr: 1.0e-5}
trainer:
  test_freq: 10
  total_epochs: 50
