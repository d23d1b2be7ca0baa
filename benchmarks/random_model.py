"""Write a published architecture with random weights, for machines that cannot download the model.

    python benchmarks/random_model.py FOLDER qwen-1.5b --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The tokenizer is padded to the model's vocabulary. vLLM never samples an id beyond the tokenizer's while the trainer
counts them all, and with random weights the two would disagree by the ratio of the sizes.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from amdllm.models.loading import generator_class

QWEN = {"model_type": "qwen2", "vocab_size": 151936, "num_key_value_heads": 2, "max_position_embeddings": 32768}
ARCHITECTURES = {
    "qwen-0.5b": QWEN | {
        "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14,
    },
    "qwen-1.5b": QWEN | {
        "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12,
    },
    "qwen-7b": QWEN | {
        "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28,
        "num_key_value_heads": 4, "vocab_size": 152064, "tie_word_embeddings": False,
    },
    "qwen3-30b": QWEN | {
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True, "tie_word_embeddings": False,
    },
    "qwen3.5-2b": {
        "model_type": "qwen3_5", "vocab_size": 248320, "max_position_embeddings": 262144, "hidden_size": 2048,
        "intermediate_size": 6144, "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "mamba_ssm_dtype": "float32",
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "granite-1b-a400m": {
        "model_type": "granitemoe", "vocab_size": 49155, "max_position_embeddings": 131072, "hidden_size": 1024,
        "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8,
        "num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0, "router_aux_loss_coef": 0.0,
    },
}  # fmt: skip
# Qwen3.5 is published with a vision tower, and verl packs batches only for that form. This one has a single layer.
TOWER = {"depth": 1, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
LOGIT_DEVIATION, MIN_LOG_DECAY = 3.0, -3.0
EXPERT_GAIN = 3  # With much more, rounding alone changes the routing, and then the output.


def write_random_model(folder: Path, architecture: str, tokenizer_name: str, layers: int | None = None) -> None:
    fields = (
        {"tie_word_embeddings": True} | ARCHITECTURES[architecture] | ({"num_hidden_layers": layers} if layers else {})
    )
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    description["model"]["vocab"] |= {f"unused{id_}": id_ for id_ in range(len(tokenizer), fields["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(description))

    torch.manual_seed(0)
    fields["eos_token_id"] = tokenizer.eos_token_id
    if fields["model_type"] == "qwen3_5":
        text = fields | {"model_type": "qwen3_5_text"}
        fields = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": text, "vision_config": TOWER}
    config = AutoConfig.for_model(**fields)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # One core draws 1.5B weights in two minutes.
        model = generator_class(config).from_config(config, dtype=torch.bfloat16).cpu()
    torch.cuda.empty_cache()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # transformers takes the logarithm of a draw that in bfloat16 may be 0.
            weight.data.clamp_(min=MIN_LOG_DECAY)
    if config.model_type == "granitemoe":
        _make_experts_matter(model)
    model.save_pretrained(folder)


@torch.no_grad()
def _make_experts_matter(model: torch.nn.Module) -> None:
    """As initialised, it finds all tokens about as likely, so an engine with the wrong experts would agree with it."""
    config, scales = model.config, model.model.norm.weight
    deviation = config.initializer_range * config.hidden_size**0.5 / config.logits_scaling
    scales.mul_(torch.randn_like(scales).sign() * LOGIT_DEVIATION / deviation)  # With one sign it repeats its input.
    for name, weight in model.named_parameters():
        if name.endswith(("output_linear.weight", "experts.down_proj")):  # The name depends on transformers' version.
            weight.mul_(EXPERT_GAIN)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--tokenizer", required=True, help="a byte-level BPE tokenizer with a chat template")
    parser.add_argument("--layers", type=int, help="cut the model to this many")
    arguments = parser.parse_args()
    write_random_model(arguments.folder, arguments.architecture, arguments.tokenizer, arguments.layers)
