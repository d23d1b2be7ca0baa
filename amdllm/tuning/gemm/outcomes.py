"""The nouns of tuning GEMMs, and what a library must offer."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from amdllm.tuned.gemm.aiter import Row
from amdllm.tuned.gemm.shape import GemmShape
from amdllm.tuning.finals import Duel
from amdllm.tuning.trials import Failure, Rounds

TUNED, KEPT, REPLACED = "tuned", "kept default", "default fails"
ELSEWHERE, FAILED = "vLLM's own kernel", "failed"


@dataclass(frozen=True)
class GemmStack:
    """All that a row depends on, beside its shape."""

    device_name: str
    arch: str
    compute_units: int
    library: str
    build: str  # A digest of TunableOp's validators, or of the rows that aiter has already.
    torch: str
    vllm: str
    aiter: str

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class GemmBriefing:
    stack: GemmStack
    table: str  # As the library has it before any tuning.


@dataclass(frozen=True)
class Result:
    """For one shape. With neither a row nor a failure, vLLM does not call the library for it."""

    row: Row | None = None
    rounds: Rounds | None = None
    default_is_wrong: bool = False
    failure: Failure | None = None

    @property
    def duel(self) -> Duel | None:
        return Duel.of({}, self.rounds) if self.rounds else None

    @property
    def outcome(self) -> str:
        if not (self.row and self.duel):
            return FAILED if self.failure else ELSEWHERE
        is_default = self.row.get("solution") == "Default"
        return REPLACED if self.default_is_wrong else TUNED if self.duel.is_won and not is_default else KEPT


class SearchError(Exception):
    """The library has no usable kernel for this shape."""


class Library(Protocol):
    name: str
    version: str  # aiter's, if it is aiter.
    table: str

    def search(self, shape: GemmShape, call: Callable[[], object], cold_bytes: int) -> Row | None:
        """The fastest kernel's row. None if `call`, which is vLLM's linear layer, never reaches the library."""

    def using(self, shape: GemmShape, row: Row) -> AbstractContextManager[None]: ...
