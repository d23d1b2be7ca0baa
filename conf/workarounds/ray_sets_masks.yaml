jobs: [train, fit, tune, serve]
platforms: [rocm]
force_env:
  RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES: ""
  RAY_EXPERIMENTAL_NOSET_ROCR_VISIBLE_DEVICES: ""
  RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES: ""
reason: >-
  AMD's vLLM image stops Ray from confining a worker to its GPU, and two ranks can then share one. verl counts any
  value as on, even 0.
source: AMD-Ecosystem/ray, docker/Dockerfile.rocm; verl issue 1575
