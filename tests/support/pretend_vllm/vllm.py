"""A stand-in for vLLM's engine that logs as vLLM does, and sleeps half as long when it finds a tuned file."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.gemm_lines import linear, tunableop, tunableop_key

SamplingParams = SimpleNamespace


class LLM:
    def __init__(
        self, tensor_parallel_size, moe_backend=None, tokens=64, wants="E=128,N=384,device_name=Made_up.json", **_
    ):
        assert tensor_parallel_size == len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 100))
        self.sleep_s = 0.04
        path = Path(os.environ.get("VLLM_TUNED_CONFIG_FOLDER", "/vllm"), wants)
        switches = {os.environ.get("VLLM_ROCM_USE_AITER"), os.environ.get("VLLM_ROCM_USE_AITER_MOE", "1")}
        if not moe_backend:
            self._look_up_a_gemm(tokens)
        if moe_backend != "triton" and switches == {"1"}:
            print("INFO Using ROCm AITER Unquantized MoE backend out of potential backends: [].")
        elif path.exists():
            print(f"INFO Using configuration from {path} for MoE layer.")
            self.sleep_s = 0.02
        else:
            print(f"WARNING Using default MoE config. Config file not found at {path}")

    def _look_up_a_gemm(self, tokens):
        if os.environ.get("PYTORCH_TUNABLEOP_ENABLED") == "1":
            table, shape = Path(os.environ["PYTORCH_TUNABLEOP_FILENAME"] % 1), linear(tokens, 1280, 5120)
            print(f"reading tuning results from {table}\nLoading results")
            if os.environ["PYTORCH_TUNABLEOP_VERBOSE"] == "3":
                print(tunableop(shape, found=tunableop_key(shape) in table.read_text()))

    def generate(self, prompts, samplings, use_tqdm):
        time.sleep(self.sleep_s)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=range(each.max_tokens))]) for each in samplings]
