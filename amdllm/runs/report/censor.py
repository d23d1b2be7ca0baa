"""A report is made to be passed on, so every text in it comes through here."""

import os
import re
from collections.abc import Mapping
from typing import Any

from amdllm.hardware.variables import REDACTED, redact

SHORTEST_SECRET = 8  # A shorter value of a variable could be an ordinary word.
_NAMED = re.compile(
    r"""((?:secret|password|passwd|(?:api|access|secret)[_-]?key|[_?&-]token)["']?[ \t]*[=:][ \t]*)"""
    r"""(?:"[^"\n]+"|'[^'\n]+'|[^\s"',&}]+)"""
    r"|(\bBearer )[\w.~+/=-]{8,}",
    re.IGNORECASE,
)
_ISSUED = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|(?:sk-|gh[pousr]_|github_pat_|wandb_v1_)[\w-]{20,}|AKIA[A-Z0-9]{16})")
# Control codes, the marks that reverse the direction of text, and halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Censor:
    def __init__(self) -> None:
        exported = (value for name, value in os.environ.items() if len(value) >= SHORTEST_SECRET and _is_secret(name))
        self._exported = sorted(exported, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._exported:
            text = text.replace(secret, REDACTED)
        text = _NAMED.sub(lambda match: (match[1] or match[2]) + REDACTED, _ISSUED.sub(REDACTED, redact(text)))
        return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)

    def data(self, data: Any, name: str = "") -> Any:
        """A copy of what JSON or YAML held under `name`."""
        if isinstance(data, Mapping):
            return {self.text(str(key)): self.data(value, str(key)) for key, value in data.items()}
        if isinstance(data, list):
            return [self.data(item, name) for item in data]
        if data is None or isinstance(data, int | float):
            return data
        return REDACTED if _is_secret(name) else self.text(str(data))


def _is_secret(name: str) -> bool:
    name = re.sub(r"[.-]", "_", name)
    return redact({name: ""})[name] == REDACTED
