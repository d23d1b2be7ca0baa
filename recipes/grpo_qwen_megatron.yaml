# The experiment of grpo_qwen, trained by Megatron. Composed and planned only: this recipe has not been run.
# It cannot extend grpo_qwen, which sets a key that only FSDP has.
defaults:
  - override /model_engine: megatron
model: Qwen/Qwen2-7B-Instruct
memory:
  check: false  # The estimate covers FSDP only.
algorithm:
  adv_estimator: grpo
data:
  train_files: builtin:gsm8k-train
  val_files: builtin:gsm8k-test
  train_batch_size: 1024
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-6}
    ppo_mini_batch_size: 256
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 24576
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    megatron:
      tensor_model_parallel_size: ${gpus_up_to:2}
  rollout:
    name: vllm
    n: 5
    tensor_model_parallel_size: ${gpus_up_to:2}
    gpu_memory_utilization: 0.6
trainer:
  test_freq: 10
  total_epochs: 50
