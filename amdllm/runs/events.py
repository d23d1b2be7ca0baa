"""What the trainer tells the command that started it."""

from dataclasses import dataclass
from typing import Any

from amdllm.tuned.proof import Proof


@dataclass(frozen=True)
class Stage:
    description: str


@dataclass(frozen=True)
class Ready:
    """The models are loaded, at `step`. Each worker has said what it found and chose."""

    step: int
    total_steps: int
    workers: list[dict[str, Any]]


@dataclass(frozen=True)
class Metrics:
    step: int
    values: dict[str, float]


Event = Stage | Ready | Metrics | Proof
