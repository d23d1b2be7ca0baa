jobs: [train, fit]
platforms: [rocm]
env:
  RAY_TRAIN_V2_ENABLED: "0"
reason: Ray Train V2 shares only CUDA's mask among its workers, so on ROCm they get a bad device index.
source: AMD LLM Extension 26.09 release notes; Ray issue 49260
