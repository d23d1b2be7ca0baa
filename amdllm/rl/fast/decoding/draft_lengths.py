"""Choose the number of draft tokens that generates fastest, from the measured acceptance and step times.

What a longer draft costs depends on the GPU, the model, the batch and its contexts, so it is not modelled. Instead a
neighbouring length is tried for a few steps now and then, and less often while it keeps losing.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile
from operator import mul
from statistics import median
from typing import NamedTuple

from amdllm.rl.fast.decoding.settings import DRAFT_LENGTHS

TIMINGS, UNTIMED = 3, 2  # The decisions in a trial. Its first and its last overlap with those of another length.
MIN_WAIT, MAX_WAIT = 18, 1152  # In steps, between two trials.
MIN_GAIN = 1.02  # A smaller one may be noise.
LOAD_CHANGE = 1.5  # When the batch has grown or shrunk by this factor, the last trial says little.
LOST_SHARE = 0.01  # After a longer draft proves slower, its next trial waits until the time lost is only this share.
HALF_LIFE, PRIOR_WEIGHT = 256, 4  # In draft tokens.


class History(NamedTuple):
    """A request's drafts so far. A hit is one whose first token was accepted. The defaults are a prior of one half."""

    hits: int = 1
    drafts: int = 2

    @property
    def hit_rate(self) -> float:
        return self.hits / self.drafts

    def after(self, counts: Sequence[int]) -> "History":
        return History(self.hits + sum(count > 1 for count in counts), self.drafts + len(counts))


class Acceptance:
    """The recent chance that a draft's token is accepted if those before it were, for each place in a draft.

    It counts the half of the requests that have accepted least so far. A rollout waits for those, and gains little from
    a response that repeats itself and accepts every draft.
    """

    def __init__(self) -> None:
        self._reached, self._accepted = ([0.0] * DRAFT_LENGTHS[-1] for _ in range(2))
        self._history: dict[str, History] = {}

    def record(self, length: int, counts: Mapping[str, Sequence[int]]) -> None:
        history = {request: self._history.get(request, History()) for request in counts}
        slower_half = sorted(counts, key=lambda request: history[request].hit_rate)[: (len(counts) + 1) // 2]
        self._history = {request: history[request].after(counts[request]) for request in counts}
        drafts_by_count = Counter(count for request in slower_half for count in counts[request])
        reached = drafts_by_count.total()
        for place in range(length):
            accepted, kept = reached - drafts_by_count[place + 1], 0.5 ** (reached / HALF_LIFE)
            self._reached[place] = kept * self._reached[place] + reached
            self._accepted[place] = kept * self._accepted[place] + accepted
            reached = accepted

    def tokens_per_step(self, length: int) -> float:
        """A place that was seldom reached is taken to be like the one before it."""
        chances = [0.5]
        for reached, accepted in zip(self._reached[:length], self._accepted, strict=False):
            chances.append((accepted + PRIOR_WEIGHT * chances[-1]) / (reached + PRIOR_WEIGHT))
        return sum(accumulate(chances[1:], mul, initial=1.0))


class DraftLengths:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._acceptance = max_tokens, Acceptance()
        self._seconds = {length: deque[float](maxlen=TIMINGS) for length in DRAFT_LENGTHS}
        self._current, self._direction = 0, 1
        self._on_trial: int | None = None
        self._cost_of_drafting = 1.0  # A step's time with drafts over its time without, when they were last compared.
        self._wait, self._steps, self._requests_at_trial = MIN_WAIT, 0, 0
        self._barred_for = dict.fromkeys(DRAFT_LENGTHS, 0.0)  # In steps.

    def choose(self, requests: int) -> int:
        """The length of the next step's drafts."""
        allowed = [length for length in DRAFT_LENGTHS if not length or (length + 1) * requests <= self._max_tokens]
        allowed = [*takewhile(lambda length: self._barred_for[length] <= 0, allowed)]
        self._current = min(self._current, allowed[-1])
        if self._on_trial not in allowed:
            self._on_trial = None
        is_other_load = not 1 / LOAD_CHANGE < self._requests_at_trial / requests < LOAD_CHANGE
        # When drafts no longer repay their fixed cost, try length 0 directly: the next shorter one would be no faster.
        is_useless = self._current and self._acceptance.tokens_per_step(self._current) < self._cost_of_drafting
        if is_useless or (is_other_load and (self._current or self._acceptance.tokens_per_step(1) > MIN_GAIN)):
            self._wait = MIN_WAIT
        is_due = self._steps >= self._wait and len(self._seconds[self._current]) == TIMINGS
        if is_due and self._on_trial is None and len(allowed) > 1:
            place = allowed.index(self._current)
            if not 0 <= place + self._direction < len(allowed):
                self._direction = -self._direction
            self._on_trial, self._requests_at_trial = 0 if is_useless else allowed[place + self._direction], requests
            self._seconds[self._on_trial].clear()
        return self._current if self._on_trial is None else self._on_trial

    def record(self, length: int, counts: Mapping[str, Sequence[int]], seconds: float | None) -> None:
        """Steps with drafts of `length`. `counts` are the tokens that each request got in each of them."""
        steps = len(next(iter(counts.values())))
        if length:
            self._acceptance.record(length, counts)
        if seconds is not None:
            self._seconds[length].append(seconds / steps)
        self._steps += steps
        self._barred_for = {each: left - steps for each, left in self._barred_for.items()}
        if length != self._on_trial:
            return
        gain = self._acceptance.tokens_per_step(length) / self._acceptance.tokens_per_step(self._current)
        if length > self._current and gain < MIN_GAIN:  # It would lose even at no cost.
            self._end_trial(has_won=False)
        elif len(self._seconds[length]) == TIMINGS:
            cost = median(self._seconds[length]) / median(self._seconds[self._current] or self._seconds[length])
            if not (length and self._current):
                self._cost_of_drafting = cost if length else 1 / cost
            if length > self._current and cost > gain:
                self._barred_for[length] = (TIMINGS + UNTIMED) * steps * (cost / gain - 1) / LOST_SHARE
            self._end_trial(has_won=gain > MIN_GAIN * cost)

    def _end_trial(self, has_won: bool) -> None:
        if has_won and self._on_trial is not None:
            self._current, self._wait = self._on_trial, MIN_WAIT
        else:
            self._direction, self._wait = -self._direction, min(2 * self._wait, MAX_WAIT)
        self._on_trial, self._steps = None, 0
