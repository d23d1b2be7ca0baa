"""The work of a weight sync for Qwen3-30B-A3B's experts, split into a tensor for each projection or left packed.

    python -m benchmarks.weight_sync [LAYERS]

As in verl, each float32 tensor is copied into a bucket on the GPU, and vLLM's own model loads it from there. Gathering
the shards and waking the engine are left out, since they take the same time both ways. Each time is a median of five.
"""

import json
import sys
import tempfile
import time
from statistics import median

import torch
from transformers import AutoConfig
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.random_model import ARCHITECTURES

FULL = ARCHITECTURES["qwen3-30b"]


def sync_s(model: torch.nn.Module, layers: int, is_split: bool) -> float:
    experts, hidden, inner = FULL["num_experts"], FULL["hidden_size"], FULL["moe_intermediate_size"]
    packed = {"gate_up_proj": (experts, 2 * inner, hidden), "down_proj": (experts, hidden, inner)}
    weights = {name: torch.randn(shape) for name, shape in packed.items()}
    bucket = torch.empty(weights["gate_up_proj"].numel())
    torch.cuda.synchronize()
    began = time.perf_counter()
    for layer in range(layers):
        for name, tensor in weights.items():
            sent, received, offset = [(f"model.layers.{layer}.mlp.experts.{name}", tensor)], [], 0
            for part_name, part in unfuse_moe_params(sent, "qwen3_moe") if is_split else sent:
                received.append((part_name, bucket[offset : offset + part.numel()].view(part.shape).copy_(part)))
                offset += part.numel()
            torch.cuda.synchronize()
            model.load_weights(received)
            torch.cuda.synchronize()
    return time.perf_counter() - began


def main(folder: str, layers: int) -> None:
    AutoConfig.for_model(**FULL | {"num_hidden_layers": layers}, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(
        folder
    )
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "attention_backend": "TRITON_ATTN"}
    config = EngineArgs(folder, dtype="bfloat16", **options).create_engine_config()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        with torch.device("cuda"):
            with set_default_torch_dtype(torch.bfloat16):
                model = initialize_model(config)
            split_s, packed_s = (median(sync_s(model, layers, way) for _ in range(5)) for way in (True, False))
    times = {"split_ms_a_layer": 1e3 * split_s / layers, "packed_ms_a_layer": 1e3 * packed_s / layers}
    print(json.dumps({"hardware": torch.cuda.get_device_name(), **times, "ratio": split_s / packed_s}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, int(sys.argv[1]) if sys.argv[1:] else 4)
