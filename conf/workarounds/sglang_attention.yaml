platforms: [rocm]
rollout: sglang
settings:
  actor_rollout_ref.rollout.engine_kwargs.sglang.attention_backend: triton
  actor_rollout_ref.rollout.engine_kwargs.sglang.disable_custom_all_reduce: true
reason: verl picks aiter's attention on ROCm. AMD validates SGLang with Triton's, and without its custom all-reduce.
source: AMD LLM Extension 26.09 release notes
