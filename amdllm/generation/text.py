"""An answer's text as its tokens come, cut at a stop string."""

from collections.abc import Sequence
from typing import Any

CONTEXT_TOKENS = 5  # Whether a token begins with a space depends on those before it.


class GrowingText:
    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._ids = list(prompt_ids[-CONTEXT_TOKENS:])
        self._context = len(self._decoded())
        self._text, self._given = "", 0
        self.is_stopped = False

    def add(self, token: int) -> str:
        """The new text that is certain: not half a character, and not what may become a stop string."""
        self._ids.append(token)
        self._text = text = self._decoded()[self._context :]
        if found := [index for stop in self._stops if (index := text.find(stop, self._given)) >= 0]:
            self._text, self.is_stopped = text[: min(found)], True
            return self.rest()
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        doubtful = (at for at in range(self._given, len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        return self._give(next(doubtful, len(text)))

    def rest(self) -> str:
        """What was held back, once no token follows."""
        return self._give(len(self._text))

    def _give(self, end: int) -> str:
        piece, self._given = self._text[self._given : end], max(end, self._given)
        return piece

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
