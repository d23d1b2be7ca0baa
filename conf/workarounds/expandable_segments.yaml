jobs: [train, fit]
platforms: [rocm]
env:
  PYTORCH_ALLOC_CONF: expandable_segments:True
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
synonyms: [PYTORCH_ALLOC_CONF, PYTORCH_CUDA_ALLOC_CONF, PYTORCH_HIP_ALLOC_CONF]
reason: >-
  Expandable segments keep the trainer's memory from fragmenting. AMD names the first variable, and vLLM's sleep mode
  looks only at the second.
source: AMD LLM Extension 26.09 release notes; vLLM, device_allocator/cumem.py
