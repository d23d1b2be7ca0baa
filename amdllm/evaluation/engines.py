"""Generate a model's responses, and free its memory before the next is loaded."""

import json
import math
import os
import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from amdllm.core.child import Child, ChildError
from amdllm.core.problems import RunFailure, first_line
from amdllm.evaluation.examples import Sampling
from amdllm.evaluation.machine import Machine
from amdllm.evaluation.prompts import Model
from amdllm.evaluation.vllm_process import run_engine
from amdllm.generation.ports import reserved_ports

CPU_BATCH, MIN_RESPONSES_PER_ENGINE = 64, 256
GRACE_S = 10
Progress = Callable[[int], None]  # Called with the number of finished responses.


class SamplingRequest(NamedTuple):
    prompt: tuple[int, ...]
    seed: int


class Generation(NamedTuple):
    tokens: list[int]
    is_truncated: bool


def generate(
    model: Model, requests: Sequence[SamplingRequest], sampling: Sampling, machine: Machine, progress: Progress
) -> list[Generation]:
    if machine.platform != "cpu":
        return _with_vllm(model, requests, sampling, machine, progress)
    try:
        return _with_transformers(model, requests, sampling, progress)
    except Exception as cause:  # Of safetensors, torch or the model's own code.
        raise RunFailure(f"{model.spec.name} could not generate: {first_line(cause)}") from None


def _with_transformers(
    model: Model, requests: Sequence[SamplingRequest], sampling: Sampling, progress: Progress
) -> list[Generation]:
    from amdllm.generation import engine
    from amdllm.models.loading import load_generator

    # Most CPUs emulate bfloat16.
    loaded, found = load_generator(model.folder, model.spec.trusts_code, dtype="float32", output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{len(missing)} of its tensors are missing, such as {missing[0]}.")
    stops, responses = engine.stop_token_ids(loaded, model.tokenizer()), dict[int, Generation]()
    parameters = sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.top_p, stops
    order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
    for first in range(0, len(order), CPU_BATCH):
        batch = order[first : first + CPU_BATCH]
        prompts = [
            engine.GenerationRequest(requests[index].prompt, *parameters, requests[index].seed) for index in batch
        ]
        for index, completion in zip(batch, engine.generate(loaded, prompts), strict=True):
            responses[index] = Generation(completion.token_ids, completion.token_ids[-1] not in stops)
        progress(len(responses))
    return [responses[index] for index in range(len(requests))]


def _with_vllm(
    model: Model, requests: Sequence[SamplingRequest], sampling: Sampling, machine: Machine, progress: Progress
) -> list[Generation]:
    """Each engine has a process, since only its end frees all of vLLM's memory. A prompt's samples share an engine."""
    spec = model.spec
    masks = machine.masks[: math.ceil(len(requests) / max(MIN_RESPONSES_PER_ENGINE, sampling.samples))]
    options = {
        "model": model.folder,
        "tokenizer": spec.tokenizer,
        "dtype": spec.dtype,
        "trust_remote_code": spec.trusts_code,
        "max_model_len": max(len(request.prompt) for request in requests) + sampling.max_tokens,
    }
    parameters = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_k", "top_p")}
    owners = [index // sampling.samples % len(masks) for index in range(len(requests))]
    with ExitStack() as stack:
        engines = []
        for number, mask in enumerate(masks):
            own = [request for request, owner in zip(requests, owners, strict=True) if owner == number]
            work = json.dumps(
                {"options": options | machine.options, "sampling": parameters, "requests": own}, default=str
            )
            env = {name: value for name, value in {**os.environ, **machine.env, **mask}.items() if value is not None}
            env |= stack.enter_context(reserved_ports(env))
            engines.append(stack.enter_context(Child(run_engine, work, grace_s=GRACE_S, env=env)))
        for child in engines:  # They then clean up side by side.
            stack.callback(child.stop)
        try:
            results = [iter(result) for result in _collect(engines, progress)]
        except ChildError as cause:
            raise RunFailure(f"vLLM failed on {spec.name}: {cause}") from None
    return [Generation(*next(results[owner])) for owner in owners]


def _collect(engines: Sequence[Child], progress: Progress) -> list[list[tuple[list[int], bool]]]:
    """Wait for each engine's responses, and not for its process, which can hang as it shuts down."""
    counts, results = dict.fromkeys(engines, 0), dict[Child, Any]()
    while running := [engine for engine in engines if engine not in results]:
        for engine in select.select(running, [], [])[0]:
            message = engine.receive()
            (counts if isinstance(message, int) else results)[engine] = message
        progress(sum(counts.values()))
    return [results[engine] for engine in engines]
