"""A model's chat template and tokenizer, without transformers, which imports torch. A test compares the two."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from amdllm.models.tiny_design import word_tokenizer

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class TemplateFailure(Exception):
    pass


class BrokenTokenizerError(Exception):
    pass


@dataclass(frozen=True)
class Chat:
    template: str | None
    tokenizer_file: Path | None  # None for the demo's.
    variables: dict[str, Any] = field(default_factory=dict)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._compiled.render(self.variables, messages=messages, add_generation_prompt=True)
        except Exception as cause:  # A template is a program, and can raise anything.
            raise TemplateFailure(str(cause)) from None

    def count_tokens(self, texts: list[str]) -> list[int]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return [len(encoding) for encoding in encodings]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self.tokenizer_file)) if self.tokenizer_file else word_tokenizer([])
        except Exception as cause:  # The library raises no narrower kind.
            raise BrokenTokenizerError(f"{self.tokenizer_file} cannot be read: {cause}.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
            value, ensure_ascii=ensure_ascii, **how
        )
        jinja.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime, "tools": None}
        # transformers' tag marks the assistant's part and leaves the text as it is.
        plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), str(self.template))
        return jinja.from_string(plain)


def read_chat(files: Mapping[str, Path], template: str | None, variables: Mapping[str, Any]) -> Chat:
    """`files` holds those of FILES that the model has."""

    def settings(name: str) -> dict[str, Any]:
        return dict(json.loads(files[name].read_bytes())) if name in files else {}

    config = settings("chat_template.json") | settings("special_tokens_map.json") | settings("tokenizer_config.json")
    stored = (
        files["chat_template.jinja"].read_text("utf-8")
        if "chat_template.jinja" in files
        else config.get("chat_template")
    )
    if isinstance(stored, list):
        stored = next((entry["template"] for entry in stored if entry["name"] == "default"), None)
    tokens = {
        name: value for name, value in config.items() if name.endswith("_token") and isinstance(value, str | dict)
    }
    tokens = {name: value["content"] if isinstance(value, dict) else value for name, value in tokens.items()}
    return Chat(template or stored, files["tokenizer.json"], tokens | dict(variables))


def _raise(message: str) -> NoReturn:
    raise TemplateFailure(message)
