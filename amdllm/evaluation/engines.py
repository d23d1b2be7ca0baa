"""Generate a model's responses, and free its memory before the next is loaded."""

import json
import math
import os
import select
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from amdllm.core.child import Child, ChildError
from amdllm.core.problems import RunFailure, first_line
from amdllm.evaluation.examples import Sampling
from amdllm.evaluation.machine import Machine
from amdllm.evaluation.prompts import Model
from amdllm.evaluation.vllm_process import SamplingRequest, run_engine
from amdllm.generation.ports import reserved_ports

CPU_BATCH, MIN_RESPONSES_PER_ENGINE = 64, 256
GRACE_S = 10
Progress = Callable[[int], None]  # Called with the number of finished responses.


class Generation(NamedTuple):
    tokens: list[int]
    is_truncated: bool


Generate = Callable[[Sequence[SamplingRequest], Progress], list[Generation]]


@contextmanager
def open_engine(model: Model, sampling: Sampling, machine: Machine, responses: int, context: int) -> Iterator[Generate]:
    """Load a model for that many responses, each of up to `context` tokens with its prompt."""
    if machine.platform == "cpu":
        with _failing_as(f"{model.spec.name} could not generate", Exception):  # Of safetensors, torch or its own code.
            generate = _with_transformers(model, sampling)
        yield _failing_as(f"{model.spec.name} could not generate", Exception)(generate)
        return
    masks = machine.masks[: math.ceil(responses / max(MIN_RESPONSES_PER_ENGINE, sampling.samples))]
    with ExitStack() as stack:
        engines = [_start_vllm(stack, model, sampling, machine, mask, context) for mask in masks]
        for child in engines:  # They then clean up side by side.
            stack.callback(child.stop)
        yield _failing_as(f"vLLM failed on {model.spec.name}", ChildError)(partial(_with_vllm, engines))


@contextmanager
def _failing_as(message: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as cause:
        raise RunFailure(f"{message}: {first_line(cause)}") from None


def _with_transformers(model: Model, sampling: Sampling) -> Generate:
    from amdllm.generation import engine
    from amdllm.models.loading import load_generator

    # Most CPUs emulate bfloat16.
    loaded, found = load_generator(model.folder, model.spec.trusts_code, dtype="float32", output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{len(missing)} of its tensors are missing, such as {missing[0]}.")
    stops = engine.stop_token_ids(loaded, model.tokenizer())
    parameters = sampling.temperature, sampling.top_k, sampling.top_p, stops

    def generate(requests: Sequence[SamplingRequest], progress: Progress) -> list[Generation]:
        order, responses = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt)), {}
        for first in range(0, len(order), CPU_BATCH):
            batch = {index: requests[index] for index in order[first : first + CPU_BATCH]}
            prompts = [engine.GenerationRequest(r.prompt, r.max_tokens, *parameters, r.seed) for r in batch.values()]
            for index, completion in zip(batch, engine.generate(loaded, prompts), strict=True):
                responses[index] = Generation(completion.token_ids, completion.token_ids[-1] not in stops)
            progress(len(responses))
        return [responses[index] for index in range(len(requests))]

    return generate


def _start_vllm(
    stack: ExitStack, model: Model, sampling: Sampling, machine: Machine, mask: Mapping[str, str | None], context: int
) -> Child:
    """Each engine has a process, since only its end frees all of vLLM's memory."""
    spec = model.spec
    options: dict[str, Any] = {"model": model.folder, "tokenizer": spec.tokenizer, "dtype": spec.dtype}
    options |= {"trust_remote_code": spec.trusts_code, "max_model_len": context}
    options |= {"mm_processor_kwargs": model.vision.processor_options} if model.vision else {}
    parameters = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")}
    env = {name: value for name, value in {**os.environ, **machine.env, **mask}.items() if value is not None}
    env |= stack.enter_context(reserved_ports(env))
    grid = model.vision and asdict(model.vision.grid)
    settings = json.dumps({"options": options | machine.options, "sampling": parameters, "grid": grid}, default=str)
    return stack.enter_context(Child(run_engine, settings, grace_s=GRACE_S, env=env))


def _with_vllm(engines: Sequence[Child], requests: Sequence[SamplingRequest], progress: Progress) -> list[Generation]:
    for number, engine in enumerate(engines):
        engine.send([request for request in requests if request.group % len(engines) == number])
    results = [iter(result) for result in _collect(engines, progress)]
    return [Generation(*next(results[request.group % len(engines)])) for request in requests]


def _collect(engines: Sequence[Child], progress: Progress) -> list[list[tuple[list[int], bool]]]:
    counts, results = dict.fromkeys(engines, 0), dict[Child, Any]()
    while running := [engine for engine in engines if engine not in results]:
        for engine in select.select(running, [], [])[0]:
            message = engine.receive()
            (counts if isinstance(message, int) else results)[engine] = message
        progress(sum(counts.values()))
    return [results[engine] for engine in engines]
