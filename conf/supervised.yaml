# Rules for the keys of `sft`, `dpo` and `reward_model`.

# The keys that each command reads. A name covers all keys under it.
read:
  both: [
    model, platform, output, cluster, run.dir, recovery, memory, workarounds, sweep, ray_kwargs.ray_init,
    actor_rollout_ref.model.path, data.train_files, data.val_files, trainer.nnodes, trainer.n_gpus_per_node,
    prepare.prompt_column, prepare.prompt_template, prepare.ignore_columns, prepare.encoding, run.accept_changes,
    fit.command, fit.batch_size, fit.max_tokens, fit.held_out,
    fit.chat_template, fit.dry_run, fit.args, fit.model_args, tuning_run,
    tuned_path.enabled, tuned_path.packed_attention, tuned_path.fused_layers, tuned_path.fused_experts,
  ]
  sft: [prepare.answer_column, prepare.choice_answers, data.apply_chat_template_kwargs, tuned_path.fused_head]
  dpo: [
    prepare.chosen_column, prepare.rejected_column, fit.beta, data.apply_chat_template_kwargs, tuned_path.fused_head,
    tuned_path.shared_prompts,
  ]
  reward_model: [prepare.chosen_column, prepare.rejected_column, fit.centering, tuned_path.shared_prompts]

# verl's keys that these commands do not read, and the key to suggest for each.
instead:
  actor_rollout_ref.actor.optim.lr: fit.args.learning_rate
  actor_rollout_ref.model.custom_chat_template: fit.chat_template
  actor_rollout_ref.model.enable_gradient_checkpointing: fit.args.gradient_checkpointing
  actor_rollout_ref.model.trust_remote_code: fit.model_args.trust_remote_code
  data.max_prompt_length: fit.max_tokens
  data.max_response_length: fit.max_tokens
  data.seed: fit.args.data_seed
  data.train_batch_size: fit.batch_size
  trainer.max_actor_ckpt_to_keep: fit.args.save_total_limit
  trainer.save_freq: fit.args.save_steps
  trainer.test_freq: fit.args.eval_steps
  trainer.total_epochs: fit.args.num_train_epochs
  trainer.total_training_steps: fit.args.max_steps

# Fields of TrainingArguments that amdllm sets itself, each with the reason or what to do instead.
reserved:
  auto_find_batch_size: a run keeps one batch size, so that it can resume
  deepspeed: fit.args.fsdp=true shards the model
  enable_jit_checkpoint: SIGTERM always saves the current step
  hub_token: a setting shows in files and process lists, so export HF_TOKEN
  label_names: the rows are made for the trainer
  logging_steps: every step is logged
  logging_strategy: every step is logged
  output_dir: checkpoints go into run.dir
  push_to_hub: upload the run's model folder when it is done
  remove_unused_columns: the rows are made for the trainer
  resume_from_checkpoint: the same run.dir resumes
  save_on_each_node: the nodes share the run folder
  save_only_model: a checkpoint without the optimizer could not be resumed
  use_cpu: platform=cpu trains on the CPU

# A value that a key may not have, and the reason.
refused_values:
  fit.args.save_strategy: [best, The last step is always saved. fit.args.load_best_model_at_end=true keeps the best too.]
  fit.args.fsdp_config.state_dict_type: [SHARDED_STATE_DICT, The run's model is made from a checkpoint with whole weights.]
  fit.args.max_steps: [0, A run needs at least one step.]

# Bounds of fields of TrainingArguments, named as pydantic names them.
ranges:
  adam_beta1: {ge: 0, lt: 1}
  adam_beta2: {ge: 0, lt: 1}
  dataloader_num_workers: {ge: 0}
  eval_steps: {gt: 0}
  gradient_accumulation_steps: {gt: 0}
  learning_rate: {ge: 0}
  num_train_epochs: {gt: 0}
  per_device_eval_batch_size: {gt: 0}
  per_device_train_batch_size: {gt: 0}
  save_steps: {gt: 0}
  save_total_limit: {gt: 0}
  seed: {ge: 0}
  warmup_steps: {ge: 0}
  weight_decay: {ge: 0}
