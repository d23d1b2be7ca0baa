"""How well scores order held-out pairs."""

import math
from typing import Any

import numpy as np

Z = 1.96  # For 95%.


def judge_pairs(scores: np.ndarray, prompts: np.ndarray) -> dict[str, Any]:
    """`scores` has a row for each pair, with the chosen answer's first. A tie counts as half right."""
    margins = scores[:, 0].astype(float) - scores[:, 1]
    right = (np.sign(margins) + 1) / 2
    low, high = interval(right, prompts)
    return {
        "loss": np.logaddexp(0, -margins).mean(),
        "accuracy": right.mean(),
        "accuracy_low": low,
        "accuracy_high": high,
        "margin": margins.mean(),
        "score_mean": scores.mean(),
        "score_std": scores.std(),
    }


def interval(right: np.ndarray, prompts: np.ndarray) -> tuple[float, float]:
    """Wilson's, for as many independent pairs as these are worth: those of one prompt are right or wrong together."""
    share, (_, groups) = right.mean(), np.unique(prompts, return_inverse=True)
    count, pairs = groups.max() + 1, len(right)
    variance = (np.bincount(groups, right - share) ** 2).sum() / pairs**2 * count / max(count - 1, 1)
    worth = np.clip(share * (1 - share) / variance, count, pairs) if variance > 1e-12 else count
    middle, weight = share + Z**2 / (2 * worth), 1 + Z**2 / worth
    reach = Z * math.sqrt(share * (1 - share) / worth + Z**2 / (4 * worth**2))
    return max((middle - reach) / weight, 0.0), min((middle + reach) / weight, 1.0)
