"""A stand-in for vLLM's engine that logs as vLLM does, and sleeps half as long when it finds a tuned file."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, moe_backend, tensor_parallel_size, wants="E=128,N=384,device_name=Made_up.json", **_):
        assert tensor_parallel_size == len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 100))
        self.sleep_s = 0.04
        path = Path(os.environ.get("VLLM_TUNED_CONFIG_FOLDER", "/vllm"), wants)
        if moe_backend == "auto" and os.environ["VLLM_ROCM_USE_AITER_MOE"] == "1":
            print("INFO Using ROCm AITER Unquantized MoE backend out of potential backends: [].")
        elif path.exists():
            print(f"INFO Using configuration from {path} for MoE layer.")
            self.sleep_s = 0.02
        else:
            print(f"WARNING Using default MoE config. Config file not found at {path}")

    def generate(self, prompts, samplings, use_tqdm):
        time.sleep(self.sleep_s)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=range(each.max_tokens))]) for each in samplings]
