"""Write one of Qwen2.5's architectures with random weights, for machines that cannot download it.

    python benchmarks/random_qwen.py FOLDER --size 1.5B --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The tokenizer is padded to the model's vocabulary. vLLM never samples an id beyond the tokenizer's while the trainer
counts them all, and with random weights the two would disagree by the ratio of the sizes.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

COMMON = {"vocab_size": 151936, "num_key_value_heads": 2, "max_position_embeddings": 32768, "tie_word_embeddings": True}
SIZES = {
    "0.5B": {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
}


def write_random_qwen(folder: Path, size: str, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    description["model"]["vocab"] |= {f"unused{id_}": id_ for id_ in range(len(tokenizer), COMMON["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(description))

    torch.manual_seed(0)
    config = Qwen2Config(**COMMON, **SIZES[size], eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="0.5B")
    parser.add_argument("--tokenizer", required=True, help="a byte-level BPE tokenizer with a chat template")
    arguments = parser.parse_args()
    write_random_qwen(arguments.folder, arguments.size, arguments.tokenizer)
