jobs: [train, tune, serve]
platforms: [rocm]
rollout: vllm
versions:
  vllm: ">0.27.0"
  torch: "<=2.12.0"
warn: keep vLLM at 0.27.0 in this image
reason: vLLM after 0.27.0 needs a torch::stable::Tensor API that the torch of AMD's 26.09 image lacks.
source: AMD LLM Extension 26.09 release notes
