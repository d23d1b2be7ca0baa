"""The config and vocabulary of the demo's model, importable without torch."""

from collections.abc import Sequence
from typing import Any

PAD, END, UNKNOWN = "<pad>", "<end>", "<unknown>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "initializer_range": 0.08,  # At the usual 0.02 the first 20 steps go to growing the logits.
}
COLOUR_OF = {"banana": "yellow", "grass": "green", "sky": "blue", "tomato": "red"}
QUESTIONS = (
    "what colour is the {}",
    "which colour is the {}",
    "name the colour of the {}",
    "tell me the colour of the {}",
    "say the colour of the {}",
    "give the colour of the {}",
    "tell me what colour is the {}",
    "say which colour is the {}",
)
WORDS = sorted({*COLOUR_OF, *COLOUR_OF.values(), *" ".join(QUESTIONS).format(*[""] * len(QUESTIONS)).split()})


def word_tokenizer(words: Sequence[str]) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate([PAD, END, UNKNOWN, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer
