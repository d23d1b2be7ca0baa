"""A Gaussian process over config and batch size together, so that a timing at one size informs the others."""

import math
from collections.abc import Sequence

import numpy as np

from amdllm.tuned.shapes import MoeShape
from amdllm.tuned.tables import Config

# How many doublings of a quantity it takes for the time to become unrelated.
LENGTH_SCALES = {
    "BLOCK_SIZE_M": 2.5,
    "BLOCK_SIZE_N": 3.0,
    "BLOCK_SIZE_K": 3.0,
    "GROUP_SIZE_M": 12.0,
    "num_warps": 3.0,
    "num_stages": 2.0,
    "waves_per_eu": 5.0,
    "matrix_instr_nonkdim": 2.5,
    "kpack": 3.0,
}
OTHER_KNOB_SCALE, REGISTERS_SCALE, LDS_SCALE, PADDING_SCALE, TOKENS_SCALE = 3.0, 3.0, 3.0, 6.0, 6.0
# What Triton and vLLM use for a knob that a config leaves out.
IMPLIED = {
    "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "num_warps": 4, "num_stages": 2, "waves_per_eu": 0,
    "matrix_instr_nonkdim": 16,
}  # fmt: skip
NOISE, OFFSET = 0.03, 0.1  # Variances, as shares of the signal's: of one timing, and of all those of one size.


class Features:
    """Places a config at a batch size in a space where distance means a difference in time."""

    def __init__(self, knobs: Sequence[str], shape: MoeShape) -> None:
        self._knobs, self._shape = knobs, shape

    def of_configs(self, configs: Sequence[Config]) -> np.ndarray:
        def doublings(knob: str) -> np.ndarray:
            values = np.array([config.get(knob, IMPLIED.get(knob, 1)) for config in configs], dtype=float)
            return np.log2(np.maximum(values, 0.5))

        rows, columns, depth = (doublings(f"BLOCK_SIZE_{side}") for side in "MNK")
        registers = rows + columns - doublings("num_warps")
        lds = np.logaddexp2(rows, columns) + depth + doublings("num_stages")
        knobs = [doublings(knob) / LENGTH_SCALES.get(knob, OTHER_KNOB_SCALE) for knob in self._knobs]
        return np.stack([rows / PADDING_SCALE, registers / REGISTERS_SCALE, lds / LDS_SCALE, *knobs], axis=1)

    def at(self, tokens: int, configs: np.ndarray) -> np.ndarray:
        """Turns the first column, a tile's rows, into the rows that it wastes on an average expert."""
        busy_rows = max(tokens * self._shape.topk / self._shape.routed_over, 1)
        padding = np.maximum(configs[:, 0] - np.log2(busy_rows) / PADDING_SCALE, 0)
        size = np.broadcast_to(np.log2(tokens) / TOKENS_SCALE, len(configs))
        return np.column_stack([size, padding, configs[:, 1:]])


def predict(seen: np.ndarray, scores: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of the score at each row of `asked`. The first column is the batch size."""
    centre, spread = scores.mean(), scores.std() or 1.0
    seen, asked = seen.astype(np.float32), asked.astype(np.float32)  # A GPU may be waiting for the answer.
    cross = _covariance(seen, asked)
    weights = np.linalg.inv(_covariance(seen, seen) + NOISE * np.eye(len(seen), dtype=np.float32)) @ cross
    variance = 1 + OFFSET - (weights * cross).sum(axis=0)
    return centre + weights.T @ (scores - centre), spread * np.sqrt(np.maximum(variance, 0))


def _covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Matern 3/2."""
    squared = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = math.sqrt(3) * np.sqrt(np.maximum(squared, 0))
    return (1 + distance) * np.exp(-distance) + np.float32(OFFSET) * (left[:, :1] == right[:, 0])
