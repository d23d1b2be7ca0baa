"""The scheduler's side of speculation and of multi-step decoding: how many tokens to reserve for each request."""

import time
from typing import Any

from amdllm.rl.fast.decoding.draft_lengths import DraftLengths
from amdllm.rl.fast.decoding.settings import STEPS, Decoding


class ReservingTokens:
    """Reserves draft tokens and further steps, unless a prefill is likely: its attention verifies drafts slowly."""

    decoding: Decoding
    running: list[Any]
    waiting: Any
    max_num_scheduled_tokens: int

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.draft_lengths = DraftLengths(self.decoding.max_tokens if self.decoding.speculates else 0)
        self.max_steps = 1 if arguments.get("log_stats") else STEPS  # vLLM's statistics have room only for a draft.
        self._reservable_steps = 0  # The worker says how many. With 0, it takes no drafts either.
        self._is_full = False  # The last decision left requests waiting, and admitted none.
        self._last: tuple[int | None, float] = (None, 0.0)  # The last output's draft length, and when it came.

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        length, steps = 0, 1
        has_more = any(request.is_prefill_chunk or request.use_structured_output for request in self.running)
        is_decoding = bool(self.running) and not has_more and (self._is_full or not self.waiting)
        if is_decoding and self._reservable_steps:
            length = self.draft_lengths.choose(len(self.running))
            fitting = self.max_num_scheduled_tokens // (len(self.running) * (length + 1))
            steps = min(max(fitting, 1), self.max_steps, self._reservable_steps)
        placeholders = [-1] * (steps * (length + 1) - 1)
        for request in self.running:
            request.spec_token_ids = placeholders
        scheduled = super().schedule(*args, **kwargs)  # type: ignore[misc]
        self._is_full = bool(self.waiting) and not scheduled.scheduled_new_reqs
        scheduled.num_spec_tokens_to_schedule = 0 if scheduled.scheduled_new_reqs else length
        scheduled.is_decoding = is_decoding and not scheduled.scheduled_new_reqs
        return scheduled

    def update_from_output(self, scheduled: Any, step: Any) -> dict[int, Any]:
        self._reservable_steps = getattr(step, "reservable_steps", self._reservable_steps)
        is_decoding = scheduled.is_decoding and scheduled.num_scheduled_tokens
        length = scheduled.num_spec_tokens_to_schedule if is_decoding else None
        (last_length, began_at), self._last = self._last, (length, now := time.perf_counter())
        if length is not None and self.decoding.speculates:
            counts = getattr(step, "tokens_by_step", None) or [[len(ids)] for ids in step.sampled_token_ids]
            seconds = now - began_at if length == last_length else None  # Steps overlap: skip the first new one.
            self.draft_lengths.record(length, dict(zip(step.req_ids, counts, strict=True)), seconds)
        return super().update_from_output(scheduled, step)  # type: ignore[misc]
