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

    def render(self, messages: Sequence[Mapping[str, Any]], is_prompt: bool = True, **variables: Any) -> str:
        try:
            return self._compiled.render(self.variables | variables, messages=messages, add_generation_prompt=is_prompt)
        except Exception as cause:  # A template is a program, and can raise anything.
            raise TemplateFailure(str(cause)) from None

    def count_tokens(self, texts: list[str], add_special_tokens: bool = False) -> list[int]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens) if texts else []
        return [len(encoding) for encoding in encodings]

    @cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]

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
        from jinja2.ext import loopcontrols
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        jinja.globals |= {"tools": None, "documents": None}
        # transformers' tag marks the assistant's part and leaves the text as it is.
        plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), str(self.template))
        return jinja.from_string(plain)


def read_chat(files: Mapping[str, Path], template: str | None, variables: Mapping[str, Any]) -> Chat:
    """`files` holds those of FILES that the model has."""
    settings: dict[str, Any] = {}
    for name in ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json"):
        stored = dict(json.loads(files[name].read_bytes())) if name in files else {}
        settings |= {key: value for key, value in stored.items() if value is not None}
    if "chat_template.jinja" in files:
        settings["chat_template"] = files["chat_template.jinja"].read_text("utf-8")
    template = template or _default_template(settings.get("chat_template"))
    return Chat(template, files["tokenizer.json"], _special_tokens(settings) | dict(variables))


def _default_template(stored: Any) -> str | None:
    if isinstance(stored, list):
        return next((entry["template"] for entry in stored if entry["name"] == "default"), None)
    return stored


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: value["content"] if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}  # `add_bos_token` is a flag.


def _to_json(value: Any, ensure_ascii: bool = False, **how: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **how)


def _raise(message: str) -> NoReturn:
    raise TemplateFailure(message)
