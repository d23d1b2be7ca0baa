# The image that verl 0.9.0 publishes for ROCm. AMD's LLM Extension 26.09 has none to pull.
image: amdagi/verl-dev:rocm7.14_torch2.12_release_0724
# What amdllm imports and an image made for verl may lack.
packages: [charset-normalizer, filelock, math-verify, openpyxl, psutil, rich]
