"""The demo's model: a random Llama that knows only the words of its task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from amdllm.models.tiny_config import CHAT_TEMPLATE, CONFIG, END, PAD, UNKNOWN, word_tokenizer


def write_tiny_model(folder: Path, words: Sequence[str], changes: Mapping[str, Any] | None = None) -> None:
    """`changes` are to the config, and may name another `model_type`."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(words), pad_token=PAD, eos_token=END, unk_token=UNKNOWN
    )
    if str((changes or {}).get("model_type")).startswith("qwen"):
        tokenizer.add_tokens(["\n", "<|im_end|>"])  # verl 0.9.1 requires these of a Qwen's tokenizer.
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)

    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        settings = {"vocab_size": len(tokenizer), **CONFIG, **special, **(changes or {})}
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).save_pretrained(folder)
