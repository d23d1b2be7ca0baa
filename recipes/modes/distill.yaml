# On-policy distillation: each sampled token's advantage is the teacher's log-probability less the student's.
# Name the teacher in distillation.teacher_models.teacher_model.model_path. The reward is only logged.
distillation:
  enabled: true
  nnodes: 1
  n_gpus_per_node: ${cpu_or_gpu:1,4}
  distillation_loss:
    loss_mode: k1
    use_policy_gradient: true
    use_task_rewards: false
    loss_max_clamp: 10.0
  teacher_models:
    teacher_model:
      inference:
        tensor_model_parallel_size: ${cpu_or_gpu:1,2}
actor_rollout_ref:
  actor:
    use_kl_loss: false
