"""What replicas tell the command, through a queue of Ray's.

Ray would pass their output only to the job that started Serve, which on a shared cluster may be another.
"""

from dataclasses import dataclass

from amdllm.serving.door import Address


@dataclass(frozen=True)
class Report:
    replica: str


@dataclass(frozen=True)
class Output(Report):
    data: bytes


@dataclass(frozen=True)
class Ready(Report):
    node: str
    pid: int
    gpus: list[str]


@dataclass(frozen=True)
class Alive(Report):
    address: Address
    metrics: str


@dataclass(frozen=True)
class Ended(Report):
    status: int
    was_asked: bool
