"""The data types of tuning, and the protocols that a kernel's back end implements."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Literal, Protocol

from amdllm.tuned_files.moe.files import Config, Table

ConfigKey = tuple[tuple[str, int], ...]
Routing = Literal["uniform", "skewed"] | list[list[int]]  # Or each layer's recorded loads.
AITER_CONFIG: Config = {"AITER": 1}  # Asks the runner of vLLM's kernel for AITER's instead.


@dataclass(frozen=True)
class Stack:
    """The GPU and software that a timing depends on. Workers share results only if their stacks are equal.

    Journals store `id`, which hashes the fields in this order.
    """

    device_name: str
    backend: str  # Triton's: "hip" or "cuda".
    arch: str | int
    warp_size: int
    compute_units: int
    shared_bytes: int  # LDS, on AMD.
    triton: str
    triton_build: str
    vllm: str
    torch: str

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(astuple(self)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class RunnerInfo:
    """What a runner reports before the first trial."""

    stack: Stack
    file: str  # The name under which vLLM looks for the tuned configs.
    sglang_file: str | None
    baselines: Table  # What vLLM would otherwise use, at every batch size that a file covers.
    baseline_is_shipped: bool
    hints: list[Table]  # Configs that do well on similar shapes or GPUs, the most promising first.
    floor_us: dict[int, float]  # The roofline, by batch size.
    has_aiter: bool = False


@dataclass(frozen=True)
class Failure:
    """Why a trial has no time.

    dropped: it overflows LDS or spills registers. error: it does not compile or launch. wrong: its output differs from
    the reference. hung, crashed: its worker timed out or died.
    """

    kind: Literal["dropped", "error", "wrong", "hung", "crashed"]
    detail: str

    @property
    def applies_to_all_sizes(self) -> bool:
        return self.kind in ("dropped", "hung", "crashed")


@dataclass(frozen=True)
class Trial:
    tokens: int
    config: Config
    us: float | None
    failure: Failure | None = None


@dataclass(frozen=True)
class Rounds:
    """Interleaved timings in microseconds, as journals store them. `control` is a second capture of the baseline."""

    baseline: list[float]
    control: list[float]
    challenger: list[float]


class UnusableGpuError(Exception):
    """This GPU is at fault and not the config, so the trial goes to another GPU."""


class Runner(Protocol):
    """Times configs, in an actor that holds one GPU. It raises only if its process must be replaced."""

    stack: Stack

    def describe(self, batch_sizes: tuple[int, ...]) -> RunnerInfo: ...

    def time(self, tokens: int, config: Config) -> float | Failure: ...

    def rebenchmark(self, tokens: int, challenger: Config, baseline: Config) -> Rounds | Failure: ...


class Compiler(Protocol):
    """Compiles configs, in an actor without a GPU, into the cache that the node's runners read."""

    def compile(self, stack: Stack, tokens: int, config: Config) -> Failure | None: ...


@dataclass(frozen=True)
class WorkerFactories:
    """What a pool calls in each actor to make its worker. Any runner that reports its stack will do."""

    runner: Callable[[], Any]
    compiler: Callable[[], Compiler] | None


@dataclass(frozen=True)
class Backend(WorkerFactories):
    """A kernel to tune: its workers, and its search space on a given stack."""

    runner: Callable[[], Runner]
    space: Callable[[Stack], list[Config]]


def key_of(config: Config) -> ConfigKey:
    return tuple(sorted(config.items()))
