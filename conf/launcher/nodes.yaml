# vLLM's own image for ROCm, with Python 3.12. AMD's LLM Extension 26.09 has no verl image to pull (docs/install.md).
image: vllm/vllm-openai-rocm:v0.27.0
# What pyproject.toml requires for training, less torch. The nodes install those that their image lacks.
packages:
  - charset-normalizer
  - filelock
  - huggingface-hub>=1.0
  - hydra-core>=1.3.2,<1.4
  - jinja2>=3.1
  - numpy
  - omegaconf>=2.3,<2.4
  - openpyxl
  - packaging
  - plotly>=6
  - psutil
  - pyarrow>=19
  - pydantic>=2.9
  - pyyaml
  - ray[default,serve,train]>=2.58,<2.61
  - requests
  - rich>=13
  - threadpoolctl
  - verl>=0.9.0,<=0.9.1
  - accelerate>=1.10
  - math-verify>=0.9
  - tokenizers>=0.20
  - TransferQueue==0.1.11
  - tensordict==0.10.0
  - cachetools
  - fastapi
  - orjson
  - pillow
  - uvicorn
