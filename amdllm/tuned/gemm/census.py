"""The shapes that some files mention, with their calls where a file counts them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from amdllm.problems import Problem, warning
from amdllm.tuned.gemm.shape import GemmShape

EXAMPLES = 3


@dataclass
class Census:
    # By library. TunableOp calls hipBLASLt, so one call can be in the logs of both.
    _calls: dict[str, Counter[GemmShape]] = field(default_factory=lambda: defaultdict(Counter))
    _uncounted: set[GemmShape] = field(default_factory=set)
    tables: int = 0
    expert_lines: int = 0
    folded_lines: int = 0
    unreadable_lines: int = 0
    faults: list[str] = field(default_factory=list)  # Of the first unreadable lines.

    def add(self, shape: GemmShape, calls: int | None = None, library: str = "") -> None:
        if calls is None:
            self._uncounted.add(shape)
        else:
            self._calls[library][shape] += calls

    @property
    def is_empty(self) -> bool:
        return not self._calls and not self._uncounted

    def calls(self) -> dict[GemmShape, int]:
        """A shape that nothing counted has 1."""
        calls = dict.fromkeys(self._uncounted, 1)
        for counts in self._calls.values():
            calls.update((shape, max(count, calls.get(shape, 0))) for shape, count in counts.items())
        return calls

    def is_counted(self, shape: GemmShape) -> bool:
        return any(shape in counts for counts in self._calls.values())

    def problems(self) -> Iterator[Problem]:
        if self.unreadable_lines:
            message = f"{self.unreadable_lines:,} of the lines could not be read: {'; '.join(self.faults)}."
            yield warning(message, fix="if processes wrote over each other, set HIPBLASLT_LOG_FILE=gemms_%i.log")
        if self.folded_lines:
            message = f"Ray folded {self.folded_lines:,} lines into others of any size, so the calls are estimates."
            yield warning(message, fix="RAY_DEDUP_LOGS=0")
        if self.expert_lines:
            message = f"{self.expert_lines:,} of the lines are of aiter's fused MoE, which is no dense GEMM."
            yield warning(message, fix="`amdllm tune` without tune.gemms tunes the experts")
        if uncounted := sum(not self.is_counted(shape) for shape in self._uncounted):
            message = f"{uncounted:,} of the shapes have no count, as aiter's log and tables hold none. Each has 1."
            yield warning(message, fix="log_shapes=true on `train` or `serve` counts calls")
