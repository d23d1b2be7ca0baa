"""vLLM's scheduler, with less to do for each token. With hundreds of requests, the GPU waits for its Python.

Apart from the tokens that `ReservingTokens` adds, it schedules exactly as vLLM's does.
tests/contract/compiled/test_scheduler.py compares the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec
from vllm.v1.outputs import LogprobsLists

from amdllm.patches.vllm import ADD_REQUEST, ALLOCATE_SLOTS, UPDATE_FROM_OUTPUT
from amdllm.patches.vllm_decoding import DRAFTS
from amdllm.rl.fast.decoding.scheduling import ReservingTokens
from amdllm.rl.fast.decoding.settings import Decoding


def make_scheduler(*, vllm_config: Any, **arguments: Any) -> Scheduler:
    """vLLM's `scheduler_cls`. It falls back to vLLM's own if an output may hold more than tokens and their scores."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    outputs = getattr(vllm_config, "aux_output_config", vllm_config.model_config)  # vLLM 0.32 has moved the option.
    has_more = outputs.enable_return_routed_experts or getattr(vllm_config.model_config, "return_sampling_mask", False)
    if (decoding := Decoding.here()) and decoding.reserves_tokens and vllm_config.use_v2_model_runner:
        DRAFTS.require()
        kind = type(kind.__name__, (ReservingTokens, kind), {"decoding": decoding})
    elif vllm_config.speculative_config:
        return kind(vllm_config=vllm_config, **arguments)
    if has_more or vllm_config.kv_transfer_config:
        return kind(vllm_config=vllm_config, **arguments)
    if not arguments.get("log_stats"):  # Its statistics time each output.
        ADD_REQUEST.require()
        UPDATE_FROM_OUTPUT.require()
        kind = type(kind.__name__, (BufferingOutputs, kind), {})
    scheduler = kind(vllm_config=vllm_config, **arguments)
    specs = [group.kv_cache_spec for group in arguments["kv_cache_config"].kv_cache_groups]
    # Without prefix caching, a recurrent state stays in the block that it got with the prompt.
    growing = [spec for spec in specs if not (type(spec) is MambaSpec and spec.mamba_cache_mode == "none")]
    if [type(spec) for spec in growing] == [FullAttentionSpec]:
        manager = scheduler.kv_cache_manager
        ALLOCATE_SLOTS.set(_at_block_boundaries(manager, growing[0].block_size), manager)
    return scheduler


def _at_block_boundaries(manager: Any, block_size: int) -> Callable[..., Any]:
    """Allocate KV blocks only at block boundaries. Tokens inside a block need no new one, and complete none."""
    allocate, nothing = ALLOCATE_SLOTS.get(manager), manager.empty_kv_cache_blocks

    def allocate_slots(
        request: Any, num_new_tokens: int, *args: Any, num_lookahead_tokens: int = 0, **more: Any
    ) -> Any:
        position = request.num_computed_tokens
        is_decoding = position > request.num_prompt_tokens and not (args or more or num_lookahead_tokens)
        if is_decoding and 0 < position % block_size < block_size - num_new_tokens:
            return nothing
        return allocate(request, num_new_tokens, *args, num_lookahead_tokens=num_lookahead_tokens, **more)

    return allocate_slots


@dataclass(slots=True)
class Buffer:
    """The tokens of a response that the server has not been sent yet."""

    has_begun: bool = False  # The first output tells the server that the prompt is read.
    ids: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)


class BufferingOutputs:
    """For a request that wants only its final output, sends the server the first token and then the rest at once."""

    requests: dict[str, Any]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._buffers: dict[str, Buffer] = {}
        self._scored: set[str] = set()

    def add_request(self, request: Any) -> None:
        super().add_request(request)  # type: ignore[misc]
        if not (wanted := request.sampling_params):
            return
        if wanted.num_logprobs is not None:
            self._scored.add(request.request_id)
        is_read_early = wanted.output_kind != RequestOutputKind.FINAL_ONLY or wanted.stop or request.resumable
        if not (is_read_early or wanted.num_logprobs):
            self._buffers[request.request_id] = Buffer()

    def update_from_output(self, scheduled: Any, step: Any) -> dict[int, Any]:
        for request_id in scheduled.finished_req_ids - self.requests.keys():
            self._buffers.pop(request_id, None)
            self._scored.discard(request_id)
        logprobs, step.logprobs = step.logprobs, None  # vLLM would cut three arrays for each token.
        by_client = super().update_from_output(scheduled, step)  # type: ignore[misc]
        for batch in by_client.values():
            batch.outputs = self._due(batch.outputs, step.req_id_to_index, logprobs)
        return by_client

    def _due(self, outputs: list[Any], rows: dict[str, int], logprobs: LogprobsLists | None) -> list[Any]:
        scores, ranks = (
            (logprobs.logprobs[:, 0].tolist(), logprobs.sampled_token_ranks.tolist()) if logprobs else ([], [])
        )
        due, starts = [], logprobs and logprobs.cu_num_generated_tokens
        for output in outputs:
            request_id, ids = output.request_id, output.new_token_ids
            buffer, row = self._buffers.get(request_id), rows.get(request_id, 0)
            is_scored = logprobs and ids and request_id in self._scored
            if buffer and buffer.has_begun:
                buffer.ids += ids
                if is_scored:
                    first = starts[row] if starts else row
                    buffer.scores += scores[first : first + len(ids)]
                    buffer.ranks += ranks[first : first + len(ids)]
                if output.finish_reason is None:
                    continue
                output.new_token_ids, output.new_logprobs = buffer.ids, _as_logprobs(buffer)
            elif logprobs and is_scored:
                output.new_logprobs = logprobs.slice_request(row, len(ids))
            if buffer:
                buffer.has_begun = True
            due.append(output)
        return due


def _as_logprobs(buffer: Buffer) -> LogprobsLists | None:
    if not buffer.scores:
        return None
    return LogprobsLists(
        np.array(buffer.ids)[:, None], np.array(buffer.scores, np.float32)[:, None], np.array(buffer.ranks)
    )
