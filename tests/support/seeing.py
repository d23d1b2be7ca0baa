"""Tiny vision-language models with a real processor, and a task that only the image can answer. Needs torchvision."""

import json

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from amdllm.diagnosis.training import DENSE
from amdllm.models.tiny_config import COLOUR_OF, CONFIG, END, PAD, UNKNOWN, WORDS, word_tokenizer

SIDE, PATCH = 64, 16
MARKERS = {name: f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }} {% endfor %}"
    "{% endif %}{% endfor %}"
)
TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 128, "intermediate_size": 128, "num_position_embeddings": 16}
TOWER |= {"patch_size": PATCH, "out_hidden_size": DENSE["hidden_size"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
TEXT = {
    "qwen3_vl": {"rope_parameters": ROPE | {"mrope_section": [24, 20, 20]}},
    "qwen3_5": {
        "rope_parameters": ROPE | {"mrope_section": [6, 5, 5], "partial_rotary_factor": 0.25},
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def write_seeing_model(folder, family):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(WORDS), pad_token=PAD, eos_token=END, unk_token=UNKNOWN
    )
    tokenizer.add_tokens(["\n", "<|im_end|>", *MARKERS.values()], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": SIDE**2, "longest_edge": 4 * SIDE**2}}
    images, videos = Qwen2VLImageProcessor(**sizes), Qwen3VLVideoProcessor(**sizes)
    Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)

    ids = {f"{name.removesuffix('_pad')}_token_id": tokenizer.vocab[marker] for name, marker in MARKERS.items()}
    text = CONFIG | DENSE | TEXT[family] | {"model_type": f"{family}_text", "vocab_size": len(tokenizer)}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    tower = TOWER | {"deepstack_visual_indexes": [0] if family == "qwen3_vl" else []}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=False, **ids)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def write_colour_rows(file, count, seed):
    """Every row has the same question, and a noisy picture of one of four colours."""
    random, colours, rows = np.random.default_rng(seed), list(COLOUR_OF.values()), []
    for number in range(count):
        colour, name = colours[number % len(colours)], f"{file.stem}-{number}.png"
        pixels = np.asarray(Image.new("RGB", (SIDE, SIDE), colour)) + random.normal(0, 20, (SIDE, SIDE, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file.with_name(name))
        rows.append({"image": name, "question": "say the colour", "answer": colour})
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file
