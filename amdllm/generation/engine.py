"""Sample completions from a transformers model, in batches made of the requests that have arrived."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from amdllm.models.routing import choosing_experts
from amdllm.models.size import model_size

BATCH_WAIT_S = 0.05  # A batch starts once no request has arrived for this long.


@dataclass(frozen=True)
class GenerationRequest:
    prompt_ids: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    wants_routes: bool = False


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # After temperature, top-k and top-p, as verl asks of vLLM.
    aborted: bool = False
    routes: list[Tensor] = field(default_factory=list)  # [tokens, layers, top-k] of each forward pass, if wanted.


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(token for token in ids if token is not None)


def generate(
    model: Any, requests: Sequence[GenerationRequest], should_abort: Callable[[], bool] = lambda: False
) -> list[Completion]:
    completions = [Completion() for _ in requests]
    remaining = steps(model, requests, completions)
    while not should_abort() and next(remaining, False):
        pass
    for request, completion in zip(requests, completions, strict=True):
        completion.aborted = not has_ended(request, completion)
    return completions


@torch.inference_mode()
def steps(model: Any, requests: Sequence[GenerationRequest], completions: Sequence[Completion]) -> Iterator[bool]:
    """Add a token to each completion, and yield whether any is unfinished.

    Each distinct prompt is prefilled once. A row leaves the batch as soon as it has ended or is marked as aborted.
    """
    active = [
        (request, completion, torch.Generator().manual_seed(request.seed))
        for request, completion in zip(requests, completions, strict=True)
    ]
    prompts = list(dict.fromkeys(request.prompt_ids for request in requests))
    tokens, mask = _pad_left(prompts)
    rows = [prompts.index(request.prompt_ids) for request in requests]  # Each active request's row in the batch.
    cache, wants_routes = None, any(request.wants_routes for request in requests)

    while active:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        with _recording_routes(model, tokens) if wants_routes else nullcontext() as routes:
            output = model(tokens, **inputs, use_cache=True, logits_to_keep=1)
        for row, (request, completion, random) in zip(rows, active, strict=True):
            if routes is not None:
                completion.routes.append(routes[row, mask[row, -tokens.shape[1] :].bool()])
            token, log_prob = _sample(output.logits[row, -1].float(), request, random)
            completion.token_ids.append(token)
            completion.log_probs.append(log_prob)

        unfinished = [index for index, (request, c, _) in enumerate(active) if not (c.aborted or has_ended(request, c))]
        kept, cache = [rows[index] for index in unfinished], output.past_key_values
        if kept != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(kept, dtype=torch.long))
        active, rows = [active[index] for index in unfinished], list(range(len(unfinished)))
        tokens = torch.tensor([completion.token_ids[-1:] for _, completion, _ in active])
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        yield bool(active)


@contextmanager
def _recording_routes(model: Any, tokens: Tensor) -> Iterator[Tensor]:
    """Yield [rows, tokens, layers, top-k], which a forward pass fills with the experts that it chooses."""
    size = model_size(model.config.to_dict())
    routes = torch.zeros(*tokens.shape, size.layers, size.topk, dtype=torch.int16)

    def record(layer: int, _scores: Tensor, chosen: Tensor) -> Tensor:
        routes[:, :, layer] = chosen.view(*tokens.shape, -1)
        return chosen

    with choosing_experts(model, size, record):
        yield routes


def has_ended(request: GenerationRequest, completion: Completion) -> bool:
    tokens = completion.token_ids
    return bool(tokens) and (tokens[-1] in request.stop_ids or len(tokens) >= request.max_tokens)


class Batcher:
    """Collects concurrent requests into batches, and runs one batch at a time."""

    def __init__(self, model: Any, max_batch: int) -> None:
        self.model = model
        self._max_batch = max_batch
        self._waiting: list[tuple[GenerationRequest, asyncio.Future[Completion]]] = []
        self._worker: asyncio.Task | None = None
        self._paused = False

    async def complete(self, request: GenerationRequest) -> Completion:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        self._start()
        return await future

    async def pause(self) -> None:
        """Abort the running batch. Other requests wait for `resume`."""
        self._paused = True
        if self._worker:
            await self._worker

    def resume(self) -> None:
        self._paused = False
        self._start()

    def _start(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting and not self._paused:
            seen = 0
            while seen < len(self._waiting) < self._max_batch:
                seen = len(self._waiting)
                await asyncio.sleep(BATCH_WAIT_S)
            batch, self._waiting = self._waiting[: self._max_batch], self._waiting[self._max_batch :]
            await self._run_batch(batch)

    async def _run_batch(self, batch: list[tuple[GenerationRequest, asyncio.Future[Completion]]]) -> None:
        try:
            requests = [request for request, _ in batch]
            results: list[Any] = await asyncio.to_thread(generate, self.model, requests, lambda: self._paused)
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if not future.cancelled():
                (future.set_exception if isinstance(result, Exception) else future.set_result)(result)


def _pad_left(prompts: Sequence[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
    longest = max(map(len, prompts))
    tokens = torch.tensor([(-1,) * (longest - len(prompt)) + prompt for prompt in prompts])
    return tokens.clamp(min=0), (tokens >= 0).long()


def _sample(logits: Tensor, request: GenerationRequest, random: torch.Generator) -> tuple[int, float]:
    if request.temperature == 0:
        log_prob, best = logits.log_softmax(-1).max(-1)
        return int(best), float(log_prob)
    logits = logits / request.temperature
    if 0 < request.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(request.top_k).values[-1], -torch.inf)
    if request.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[1:][ranked.cumsum(-1)[:-1] >= request.top_p], -torch.inf)
    log_probs = logits.log_softmax(-1)
    # One uniform draw against the running sum is several times faster than torch.multinomial.
    running = log_probs.exp().cumsum(-1, dtype=torch.float64)
    draw = torch.rand((), generator=random, dtype=torch.float64) * running[-1]
    token = int(torch.searchsorted(running, draw, right=True))
    return token, float(log_probs[token])
