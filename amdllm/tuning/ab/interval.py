"""How much faster one arm is than another, from runs that were made in pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

# Student's t for a two-sided 95% interval, by degrees of freedom. Beyond it, the last errs on the safe side.
T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, arm: Sequence[float], base: Sequence[float]) -> "Ratio":
        logs = [math.log(ours / theirs) for ours, theirs in zip(arm, base, strict=True)]
        margin = T_95[min(len(logs) - 1, len(T_95)) - 1] * stdev(logs) / math.sqrt(len(logs))
        return cls(*(math.exp(fmean(logs) + offset) for offset in (0, -margin, margin)))

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no measurable difference"
