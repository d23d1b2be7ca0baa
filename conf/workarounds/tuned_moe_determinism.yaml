jobs: [train, serve]
rollout: vllm
if_env:
  VLLM_TUNED_CONFIG_FOLDER: "?*"
  VLLM_BATCH_INVARIANT: "1"
warn: actor_rollout_ref.rollout.full_determinism=false, and unset VLLM_BATCH_INVARIANT
reason: In batch-invariant mode vLLM skips every tuned MoE file without a message.
source: vLLM, fused_moe.py
