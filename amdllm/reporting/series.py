"""The series that charts show: built from metrics, and thinned if the page cannot hold every step."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MAX_MAGNITUDE = 1e300  # Values are clamped to this, so that sums and axis ranges stay finite.


@dataclass(frozen=True, eq=False)
class Series:
    x: np.ndarray  # Ascending.
    y: np.ndarray  # NaN where a value was recorded and is not finite.
    is_noisy: bool = False  # The page may smooth it.

    @classmethod
    def of(cls, points: Iterable[tuple[Any, Any]]) -> Self:
        """Build a series from (x, y) pairs, leaving out those that are not finite numbers."""
        known = sorted((to_float(x), to_float(y)) for x, y in points if math.isfinite(to_float(x) + to_float(y)))
        return cls(*np.array(known).reshape(-1, 2).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).T)

    @property
    def finite(self) -> np.ndarray:
        return self.y[~np.isnan(self.y)]

    def window(self, max_points: int) -> int:
        """How many steps become one point, or 0 if every step is kept. A power of 2 aligns the windows of all runs."""
        if len(self.x) <= max_points:
            return 0
        return 2 ** math.ceil(math.log2(max((self.x[-1] - self.x[0] + 1) / max(max_points // 3 - 1, 1), 2)))

    def as_json(self, max_points: int) -> dict[str, Any]:
        """Every point, or else each window's mean and range. `gaps` are steps whose value is not finite."""
        is_gap = np.isnan(self.y)
        if not (window := self.window(max_points)):
            return {
                "x": _whole(self.x),
                "y": _rounded(self.y),
                "gaps": _whole(self.x[is_gap]),
                "isNoisy": self.is_noisy,
            }
        _, starts, counts = np.unique(self.x // window, return_index=True, return_counts=True)
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(np.nan_to_num(self.y), starts) / np.add.reduceat(~is_gap, starts, dtype=int)
        gaps = self.x[is_gap]
        return {
            "x": _whole(self.x[starts + counts // 2]),
            "y": _rounded(means),
            "low": _rounded(np.fmin.reduceat(self.y, starts)),
            "high": _rounded(np.fmax.reduceat(self.y, starts)),
            "gaps": _whole(gaps[np.unique(gaps // window, return_index=True)[1]]),
            "isNoisy": self.is_noisy,
            "window": window,
        }


def _whole(values: np.ndarray) -> list[int]:
    return list(map(int, values.tolist()))


def _rounded(values: np.ndarray) -> list[float | None]:
    values = np.where(np.abs(values) < 1 / MAX_MAGNITUDE, 0, values)  # No axis can be divided so finely.
    return [None if math.isnan(value) else float(f"{value:.6g}") for value in values.tolist()]


def to_float(value: Any) -> float:
    """Convert a JSON number to a float, and anything else to NaN."""
    try:
        return float(value) if isinstance(value, int | float) else math.nan
    except OverflowError:
        return math.nan


def by_metric(rows: Iterable[Mapping[str, Any]]) -> dict[str, Series]:
    """Turn rows into a series for each metric. The later of two values for one step wins."""
    # Rows with the same names share one array, for speed.
    packed: dict[tuple[str, ...], array] = defaultdict(lambda: array("d"))
    for order, row in enumerate(rows):
        try:
            names, values = tuple(row), array("d", row.values())
        except (TypeError, OverflowError):
            numeric = {name: to_float(value) for name, value in row.items() if not isinstance(value, str | list | dict)}
            names, values = tuple(numeric), array("d", numeric.values())
        values.append(order)
        packed[names].extend(values)
    parts = defaultdict(list)
    for names, values in packed.items():
        *columns, row_numbers = np.frombuffer(values).reshape(-1, len(names) + 1).T
        for name, column in zip(names, columns, strict=True):
            parts[name].append((columns[names.index("step")], column, row_numbers))
    parts.pop("step", None)
    return {name: _joined(*map(np.concatenate, zip(*pieces, strict=True))) for name, pieces in parts.items()}


def _joined(steps: np.ndarray, values: np.ndarray, row_numbers: np.ndarray) -> Series:
    ranked = np.lexsort((row_numbers, steps))
    last = ranked[np.append(np.diff(steps[ranked]) != 0, True)]
    finite = np.where(np.isfinite(values[last]), values[last].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)
    return Series(steps[last], finite, is_noisy=True)
