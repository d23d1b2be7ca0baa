"""A reward model's score on a CPU."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification


class Classifier:
    def __init__(self, model: str, dtype: str) -> None:
        self._model = AutoModelForSequenceClassification.from_pretrained(model, dtype=dtype).eval()
        # vLLM reads the last token. transformers would pass over it if it is also the one that pads.
        self._model.config.get_text_config().pad_token_id = None

    @torch.inference_mode()
    def score(self, tokens: Sequence[int]) -> float:
        """The logit of the last label, as verl takes it from vLLM."""
        return float(self._model(torch.tensor([tokens]), use_cache=False).logits[0, -1])
