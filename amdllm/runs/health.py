"""Signs in the metrics that a run is going on, but not learning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median

from amdllm.runs.metrics import REWARD

Rows = Sequence[Mapping[str, float | None]]  # Of training steps, the oldest first.

WINDOW = 5
LOSSES = ("actor/pg_loss", "actor/kl_loss", "actor/grad_norm", "critic/vf_loss", "critic/grad_norm")
MOST_DRIFT = 0.05  # vLLM and the trainer differ by under 0.01 in bfloat16.
SHORTEST_PROSE = 16  # Under this limit, answers are meant to end by being cut.


class Health:
    """Reports each sign when it appears, and again only if it has gone and come back."""

    def __init__(self) -> None:
        self._present: set[Callable[[Rows], str | None]] = set()

    def new_signs(self, rows: Rows) -> Iterator[str]:
        steps = [row for row in rows if REWARD in row]
        for sign in (_non_finite, _flat, _collapsed, _clipped, _drift) if steps else ():
            if not (text := sign(steps)):
                self._present.discard(sign)
            elif sign not in self._present:
                self._present.add(sign)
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
        return (
            f"All answers have scored alike for {WINDOW} steps, now {highest[-1]:g}, so there is nothing to learn from."
        )
    return None


def _collapsed(rows: Rows) -> str | None:
    """Half of the way from its best to the lowest score, and by more than steps differ anyway."""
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


def _clipped(rows: Rows) -> str | None:
    shares, lengths = (_series(rows[-WINDOW:], f"response_length/{name}") for name in ("clip_ratio", "max"))
    if len(shares) == WINDOW and fmean(shares) > 0.5 and max(lengths) > SHORTEST_PROSE:
        return (
            f"{fmean(shares):.0%} of the answers are cut at {max(lengths):,.0f} tokens. Raise data.max_response_length."
        )
    return None


def _drift(rows: Rows) -> str | None:
    """Answers that older weights wrote, as in asynchronous training, are meant to differ."""
    fresh = [row for row in rows[-WINDOW:] if not row.get("training/off_policy/trajectory_staleness_worst/max")]
    if (gap := max(_series(fresh, "training/rollout_probs_diff_mean"), default=0)) > MOST_DRIFT:
        return (
            f"The rollout's probabilities differ from the trainer's by {gap:.2f}, so it may have other weights. "
            "Try actor_rollout_ref.rollout.enforce_eager=true, and VLLM_ROCM_USE_AITER=0."
        )
    return None
