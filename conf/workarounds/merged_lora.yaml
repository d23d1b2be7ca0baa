rollout: vllm
versions:
  verl: "==0.9.0"
  vllm: ">=0.25.0"
if_set: actor_rollout_ref.model.lora_rank
settings:
  actor_rollout_ref.model.lora.merge: true
reason: verl 0.9.0 gives these releases of vLLM the adapters of q, k and v under one name, and those of gate and up too.
source: verl 0.9.1, which mends it in verl/utils/vllm/utils.py
