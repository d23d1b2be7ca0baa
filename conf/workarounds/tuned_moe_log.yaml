jobs: [train, serve]
rollout: vllm
if_env:
  VLLM_TUNED_CONFIG_FOLDER: "?*"
env:
  VLLM_LOGGING_LEVEL: INFO
reason: vLLM reports that it loaded a tuned MoE file at INFO, and verl logs only warnings.
source: verl, trainer/constants_ppo.py; vLLM, fused_moe.py
