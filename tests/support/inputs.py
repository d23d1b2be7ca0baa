"""Models without weights, and data, for plans of jobs that no test runs."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from amdllm.models.tiny_config import CHAT_TEMPLATE, word_tokenizer

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": False}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES += ("vocab_size", "max_position_embeddings")
QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "spatial_merge_size": 2}
QWEN3_5 = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
QWEN3_5 |= {"linear_conv_kernel_dim": 4, "full_attention_interval": 4}


def with_tower(model_type, sizes, **text):
    text |= {"model_type": f"{model_type}_text", **dict(zip(SIZES, sizes, strict=True))}
    return {"model_type": model_type, "tie_word_embeddings": False, "text_config": text, "vision_config": QWEN_TOWER}


# The sizes in the config.json of each model that a recipe names.
MODELS = {
    "Qwen2-7B-Instruct": QWEN2 | dict(zip(SIZES, (3584, 18944, 28, 28, 4, 152064, 32768), strict=True)),
    "Qwen2.5-7B-Instruct": QWEN2 | dict(zip(SIZES, (3584, 18944, 28, 28, 4, 152064, 32768), strict=True)),
    "Qwen2.5-Math-7B": QWEN2 | dict(zip(SIZES, (3584, 18944, 28, 28, 4, 152064, 4096), strict=True)),
    "deepseek-llm-7b-chat": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    | dict(zip(SIZES, (4096, 11008, 30, 32, 32, 102400, 4096), strict=True)),
    "SmolLM2-135M-Instruct": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    | dict(zip(SIZES, (576, 1536, 30, 9, 3, 49152, 8192), strict=True)),
    "Qwen3-VL-8B-Instruct": with_tower("qwen3_vl", (4096, 12288, 36, 32, 8, 151936, 262144), head_dim=128),
    "Qwen3.5-27B": with_tower(
        "qwen3_5", (5120, 17408, 64, 24, 4, 248320, 262144), linear_num_value_heads=48, **QWEN3_5
    ),
    "Qwen3.5-35B-A3B": with_tower(
        "qwen3_5_moe",
        (2048, None, 40, 16, 2, 248320, 262144),
        **QWEN3_5 | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "Qwen3-8B": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 128}
    | dict(zip(SIZES, (4096, 12288, 36, 32, 8, 151936, 40960), strict=True)),
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | dict(zip(SIZES, (2048, 6144, 48, 32, 4, 151936, 40960), strict=True)),
}


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="amdllm-tests-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def described_model(name="Qwen2-7B-Instruct", **changes):
    """A model folder with a config and a word-level tokenizer, and no weights."""
    folder = Path(tempfile.mkdtemp(dir=scratch()), name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(MODELS[name] | changes))
    template = "{{ tools or '' }}" * name.startswith("Qwen2.5") + CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    word_tokenizer([]).save(str(folder / "tokenizer.json"))
    return folder


def described_reward_model(name="Qwen2-7B-Instruct", **changes):
    return described_model(name, architectures=("Qwen2ForSequenceClassification",), **changes)


@cache
def sums(rows, first=0):
    """A JSON Lines file of additions, in GSM8K's format."""
    path = scratch() / f"sums-{rows}-from-{first}.jsonl"
    records = (
        {"question": f"What is {number} + 1?", "answer": f"#### {number + 1}"} for number in range(first, first + rows)
    )
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path
