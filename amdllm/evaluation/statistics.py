"""pass@k, and intervals over questions. A question's samples are not independent evidence, so each counts as one value.

The plain interval, a mean and its standard error, has no width when every question has the same value, and covers too
seldom near 0 and 1. So a few made-up questions are added at the ends of the range first. For values of 0 and 1 that is
Agresti and Coull's interval (1998), and for their differences Bonett and Price's (2012).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - correct, k)) / draws


def mean_of(values: Sequence[float], confidence: float) -> Estimate:
    """Of a value from 0 to 1 for each question."""
    z = _z(confidence)
    return _padded(values, z, lowest=0.0, at_each_end=z * z / 2)


def difference_of(values: Sequence[float], base: Sequence[float], confidence: float) -> Estimate:
    """Question by question, so that what makes a question hard for both models cancels."""
    differences = [ours - theirs for ours, theirs in zip(values, base, strict=True)]
    return _padded(differences, _z(confidence), lowest=-1.0, at_each_end=1.0)


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def _padded(values: Sequence[float], z: float, lowest: float, at_each_end: float) -> Estimate:
    count, mean = len(values) + 2 * at_each_end, fmean(values)
    centre = (math.fsum(values) + at_each_end * (lowest + 1)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += at_each_end * ((lowest - centre) ** 2 + (1 - centre) ** 2)
    margin = z * math.sqrt(squares) / count
    return Estimate(mean, max(min(centre - margin, mean), lowest), min(max(centre + margin, mean), 1.0))
