platforms: [rocm]
rollout: vllm
versions:
  vllm: "<=0.11.0"
settings:
  actor_rollout_ref.rollout.free_cache_engine: false
  actor_rollout_ref.rollout.enable_sleep_mode: false
  reward.reward_model.rollout.free_cache_engine: false
  reward.reward_model.rollout.enable_sleep_mode: false
reason: These releases of vLLM cannot sleep on ROCm.
source: verl 0.9.0, docs/amd_tutorial/amd_vllm_page.rst
