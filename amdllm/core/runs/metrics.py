"""metrics.jsonl, with one flat object for each step, and the health checks that warn of a run that is not learning."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from amdllm.core.files import write_text

METRICS_FILE = "metrics.jsonl"
REWARD = "critic/score/mean"
ROLLOUT_GAP = "training/rollout_logprob_gap"
MIN_AVERAGED_STEPS = 5

Rows = Sequence[Mapping[str, float | None]]  # Training steps, oldest first.
WINDOW = 5  # The recent steps that a health check looks at.
LOSSES = ("actor/pg_loss", "actor/kl_loss", "actor/grad_norm", "critic/vf_loss", "critic/grad_norm")
MAX_DRIFT = 0.05  # vLLM and the trainer differ by under 0.01 in bfloat16.
MAX_SHORT_RESPONSE = 16  # With a limit of at most this many tokens, truncation is intended.


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = read_metrics(path)

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._rewrite()

    def record(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        if self.rows and self.rows[-1]["step"] == step:  # A save or a resumed run's validation adds to a step.
            self.rows[-1] |= row
            self._rewrite()
        else:
            self.rows.append(row)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def _rewrite(self) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))


def read_metrics(path: Path, prefixes: tuple[str, ...] = ("",)) -> list[dict[str, Any]]:
    """Read `step` and the metrics with one of these prefixes. A half-written last line is left out."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="\n") as file:
        rows = (json.loads(line) for line in file if line.endswith("\n") and line.strip())
        return [
            {sys.intern(name): row[name] for name in row if name == "step" or name.startswith(prefixes)} for row in rows
        ]


def averaging_window(steps: int) -> int:
    """How many steps to average for the first and the last value of a noisy metric: a tenth, without overlap."""
    return min(max(MIN_AVERAGED_STEPS, steps // 10), max(steps // 2, 1))


def validation_scores(rows: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """Each validation's mean score over the data sources, by step. One without a score counts as the worst."""
    scores = {
        row["step"]: [value for name, value in row.items() if name.startswith("val-core/") and "/mean@" in name]
        for row in rows
    }
    return {step: -math.inf if None in values else fmean(values) for step, values in scores.items() if values}


class Health:
    """Gives each health warning when its condition starts, and again only if that has ended and come back."""

    def __init__(self) -> None:
        self._failing: set[Callable[[Rows], str | None]] = set()

    def new_warnings(self, rows: Rows) -> Iterator[str]:
        steps = [row for row in rows if REWARD in row]
        for check in (_non_finite, _flat, _collapsed, _truncated, _drift) if steps else ():
            if not (text := check(steps)):
                self._failing.discard(check)
            elif check not in self._failing:
                self._failing.add(check)
                yield text


def _series(rows: Rows, name: str) -> list[float]:
    return [value for row in rows if (value := row.get(name)) is not None]


def _non_finite(rows: Rows) -> str | None:
    if names := [name for name in LOSSES if any(row.get(name, 0) is None for row in rows[-WINDOW:])]:
        return f"{names[0]} is not finite, and verl skips such an update. Lower the learning rate, or check the reward."
    return None


def _flat(rows: Rows) -> str | None:
    highest, lowest = (_series(rows[-WINDOW:], f"critic/score/{end}") for end in ("max", "min"))
    if len(highest) == WINDOW and highest == lowest:
        return f"All responses have scored alike for {WINDOW} steps, now {highest[-1]:g}, so nothing can be learnt."
    return None


def _collapsed(rows: Rows) -> str | None:
    """Warn if the reward has fallen halfway from its best to the lowest score, and by more than its noise."""
    rewards = _series(rows, REWARD)
    if len(rewards) < 2 * WINDOW:
        return None
    best = max(fmean(rewards[end - WINDOW : end]) for end in range(WINDOW, len(rewards) + 1))
    now, floor = fmean(rewards[-WINDOW:]), min(_series(rows, "critic/score/min") or rewards)
    noise = median(abs(later - earlier) for earlier, later in pairwise(rewards))
    if best - now > max((best - floor) / 2, 3 * noise):
        return (
            f"The reward has collapsed from {best:.3g} to {now:.3g}. Copy an earlier checkpoint before it is removed."
        )
    return None


def _truncated(rows: Rows) -> str | None:
    shares, lengths = (_series(rows[-WINDOW:], f"response_length/{name}") for name in ("clip_ratio", "max"))
    if len(shares) == WINDOW and fmean(shares) > 0.5 and max(lengths) > MAX_SHORT_RESPONSE:
        return (
            f"{fmean(shares):.0%} of the responses are truncated at {max(lengths):,.0f} tokens. "
            "Raise data.max_response_length."
        )
    return None


def _drift(rows: Rows) -> str | None:
    """Warn if the rollout disagrees with the trainer. Steps with stale responses, as in async mode, are exempt."""
    fresh = [row for row in rows[-WINDOW:] if not row.get("training/off_policy/trajectory_staleness_worst/max")]
    if (gap := max(_series(fresh, "training/rollout_probs_diff_mean"), default=0)) > MAX_DRIFT:
        return (
            f"The rollout's probabilities differ from the trainer's by {gap:.2f}, so it may have other weights. "
            "Try actor_rollout_ref.rollout.enforce_eager=true, and VLLM_ROCM_USE_AITER=0."
        )
    return None
