"""Count tokens without importing transformers, which imports torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from amdllm.core.child import ChildError, ChildProcess
from amdllm.models.tiny_config import WORDS, word_tokenizer


class BrokenTokenizerError(Exception):
    pass


@dataclass(frozen=True)
class FileTokenizer:
    file: Path | None = None  # A tokenizer.json, or None for the demo's tokenizer.

    def count_tokens(self, texts: list[str], add_special_tokens: bool = False) -> list[int]:
        encodings = self._loaded.encode_batch_fast(texts, add_special_tokens=add_special_tokens) if texts else []
        return [len(encoding) for encoding in encodings]

    @cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._loaded.get_added_tokens_decoder().values() if token.special]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._loaded.get_vocab(with_added_tokens=False)

    @cached_property
    def _loaded(self) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self.file)) if self.file else word_tokenizer(WORDS)
        except Exception as cause:  # The library raises no narrower kind.
            raise BrokenTokenizerError(f"{self.file} cannot be read: {cause}.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


@dataclass(frozen=True)
class TransformersTokenizer:
    """Runs AutoTokenizer in a child process, for SentencePiece, vocab.json with merges.txt, or remote code."""

    source: str
    trusts_code: bool
    file: Path  # Its tokenizer_config.json.

    def count_tokens(self, texts: list[str], add_special_tokens: bool = False) -> list[int]:
        return self._call("count_tokens", texts, add_special_tokens) if texts else []

    @cached_property
    def special_tokens(self) -> list[str]:
        return self._call("special_tokens")

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            return self._child.call(
                f"amdllm.models.auto_tokenizer:{function}", self.source, self.trusts_code, *arguments
            )
        except ChildError as cause:
            raise BrokenTokenizerError(f"The tokenizer of {self.source} cannot be loaded: {cause}.") from None

    @cached_property
    def _child(self) -> ChildProcess:
        return ChildProcess()
