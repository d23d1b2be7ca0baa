# GRPO with LoRA. FSDP2 merges an adapter layer by layer, where FSDP1 gathers the whole model.
defaults: [grpo_qwen, modes/lora]
actor_rollout_ref:
  actor:
    strategy: fsdp2
    optim: {lr: 1.0e-5}
