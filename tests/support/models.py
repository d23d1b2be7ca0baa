"""Small random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS

VOCABULARY = 300
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PARTICULARS = {
    "glm4_moe": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 0,
    }
    | {"n_group": 4, "topk_group": 2},
    "granite": {"logits_scaling": 6.0, "attention_multiplier": 0.05, "tie_word_embeddings": True},
    "granitemoe": {"logits_scaling": 6.0, "attention_multiplier": 0.05},
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4},
    "phi3": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": QWEN_EXPERTS,
}


def random_model(model_type, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL | PARTICULARS.get(model_type, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def write_random_model(folder, model_type, **changes):
    """With the tiny task's tokenizer."""
    write_tiny_model(folder, WORDS)
    model = random_model(model_type, **changes)
    model.save_pretrained(folder)
    return model


def write_servable_model(folder):
    """Every token that it can sample is a word, and a response can take minutes."""
    write_random_model(folder, "llama", vocab_size=len(WORDS) + 3, max_position_embeddings=50_000)
    return folder
