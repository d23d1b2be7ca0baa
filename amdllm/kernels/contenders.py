"""The implementations of each operation of the tuned path, with how to check each and how to time it.

An operation's contenders are in the order of preference. The last one is plain PyTorch, which the others replace.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import silu

from amdllm.kernels import checks, gated_delta, layers
from amdllm.kernels.attention import Attention, Packing, backends_for
from amdllm.kernels.experts import fused_experts
from amdllm.kernels.experts_tiles import Tiles, nearest_tiles
from amdllm.kernels.head import Passes, fused_head, passes_for, pytorch_passes
from amdllm.models.size import GatedDelta, model_size

PLAIN = "PyTorch"
ROUNDS, MAX_ROUNDS = 5, 25
MARGIN = 1.05  # A smaller lead may be noise, and does not overturn the order of preference.
SEQUENCE_TOKENS = (3072, 1536, 1024, 768, 512, 512, 384, 256, 128)  # A micro-batch with a heavy tail.
HEAD_TOKENS, EXPERT_TOKENS = 2048, 8192
CHECKED_EXPERTS, CHECKED_TOKENS = 3, 300  # Few, as their weights are copied to float64.
MAX_TIMED_VOCABULARY = 32768  # The head works slice by slice, so more would only take more memory.
LAYER_ELEMENTS = 2**25
BACKLOG_BYTES, BACKLOG_PASSES = 2**28, 64  # A few milliseconds of writing.

Call = Callable[[], Any]


@dataclass(frozen=True)
class Sizes:
    """What the operations need to know of a model, and where it runs."""

    hidden: int
    inner: int
    heads: int
    kv_heads: int
    width: int  # Of a head.
    vocabulary: int
    sliding: bool
    dtype: torch.dtype
    device: torch.device
    has_sinks: bool = False
    has_offset_norm: bool = False
    logit_cap: float = 0.0

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, device: torch.device) -> Self:
        """From a transformers config. If its sizes cannot be read they are 0, and only the optimizer can be timed."""
        try:
            size = model_size(config.to_dict())
        except LookupError:
            return cls(0, 0, 0, 0, 0, 0, False, dtype, device)
        widths = size.hidden, size.dense_width, size.heads, size.kv_heads, size.query_width // size.heads
        is_sliding = bool(getattr(config.get_text_config(), "sliding_window", None))
        return cls(*widths, size.vocabulary, is_sliding, dtype, device)

    def random(self, *shape: int) -> Tensor:
        """A tensor for a timing. It leaves the global generator alone, which training depends on."""
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[], Call]  # Allocates inputs, and returns the call to time.
    check: Call = lambda: None  # Raises if the results are wrong. What a model would run anyway needs none.


def attention_contenders(sizes: Sizes) -> list[Contender]:
    def prepare(attention: Attention) -> Call:
        packing = Packing.of(torch.tensor([0, *accumulate(SEQUENCE_TOKENS)], device=sizes.device))
        counts = sizes.heads, sizes.kv_heads, sizes.kv_heads
        inputs = [sizes.random(sum(SEQUENCE_TOKENS), count, sizes.width) for count in counts]
        return _with_backward(lambda *inputs: attention(inputs[0], inputs[1], inputs[2], packing, 0.1, None), *inputs)

    return [
        Contender(name, partial(prepare, attention), partial(check_attention_at, sizes, attention))
        for name, attention in backends_for(sizes.device).items()
    ]


def check_attention_at(sizes: Sizes, attention: Attention, with_prefixes: bool = False) -> None:
    settings = sizes.width, sizes.sliding, sizes.dtype, sizes.device, with_prefixes, sizes.has_sinks
    checks.check_attention(attention, sizes.heads, sizes.kv_heads, *settings)
    if sizes.device.type != "cpu":  # Where the long check would take seconds.
        checks.check_long_attention(attention, *settings)


def convolution_contenders(sizes: Sizes, layer: GatedDelta) -> list[Contender]:
    def prepare(convolution: gated_delta.Convolution) -> Call:
        packing = Packing.of(torch.tensor([0, *accumulate(SEQUENCE_TOKENS)], device=sizes.device))
        inputs = sizes.random(sum(SEQUENCE_TOKENS), layer.channels), sizes.random(layer.channels, layer.taps)
        return _with_backward(partial(gated_delta.convolve, convolution, packing=packing), *inputs)

    settings = layer.taps, sizes.dtype, sizes.device
    return [
        Contender(name, partial(prepare, each), partial(checks.check_convolution, each, *settings))
        for name, each in gated_delta.convolutions_for(sizes.device).items()
    ]


def rule_contenders(sizes: Sizes, layer: GatedDelta) -> list[Contender]:
    settings = layer.state_shape, sizes.dtype, sizes.device

    def prepare(rule: gated_delta.Rule, lengths: tuple[int, ...] = SEQUENCE_TOKENS[-4:]) -> Call:
        inputs = checks.rule_inputs(sum(lengths), *settings)
        return _with_backward(lambda *inputs: rule(inputs, lengths, None)[0], *inputs)

    def check(rule: gated_delta.Rule) -> None:
        if rule is gated_delta.library_rule:  # The library autotunes on its first batch, so give it a long one.
            prepare(rule, 2 * SEQUENCE_TOKENS)()
        checks.check_rule(rule, *settings)

    rules = gated_delta.rules_for(sizes.device)
    return [Contender(name, partial(prepare, each), partial(check, each)) for name, each in rules.items()]


def head_passes(device: torch.device) -> dict[str, Callable[[], Passes]]:
    """The fused head's passes by name, as functions, since Triton may fail to import."""
    triton = {} if device.type == "cpu" else {"Triton": partial(passes_for, device)}
    return triton | {PLAIN: partial(pytorch_passes, device)}


def head_contenders(sizes: Sizes) -> list[Contender]:
    """Both work in slices. Whole logits do not compete, as the plan's micro-batches leave no memory for them."""

    def prepare(passes: Callable[[], Passes]) -> Call:
        weight = sizes.random(min(sizes.vocabulary, MAX_TIMED_VOCABULARY), sizes.hidden)
        labels = torch.arange(HEAD_TOKENS, device=sizes.device) % len(weight)
        head = partial(fused_head, labels=labels, scale=torch.full_like(labels, 0.02, dtype=torch.float32))
        hidden = sizes.random(HEAD_TOKENS, sizes.hidden)
        return _with_backward(lambda *inputs: head(*inputs, passes=passes(), cap=sizes.logit_cap)[0], hidden, weight)

    def check(passes: Callable[[], Passes]) -> None:
        checks.check_head(passes(), sizes.hidden, sizes.dtype, sizes.device, sizes.logit_cap)

    return [
        Contender(name, partial(prepare, passes), partial(check, passes))
        for name, passes in head_passes(sizes.device).items()
    ]


def layer_contenders(sizes: Sizes) -> dict[str, list[Contender]]:
    """By layer, the fused kernel and the operations that transformers runs."""
    on_device = sizes.dtype, sizes.device

    def rows(*shape: int) -> Tensor:
        return sizes.random(LAYER_ELEMENTS // math.prod(shape), *shape)

    def norm(function: Callable[..., Tensor]) -> Call:
        return _with_backward(partial(function, epsilon=1e-6), rows(sizes.hidden), sizes.random(sizes.hidden))

    def swiglu(function: Callable[..., Tensor]) -> Call:
        return _with_backward(function, rows(sizes.inner), rows(sizes.inner))

    def rotary(function: Callable[..., Tensor]) -> Call:
        states = rows(sizes.heads, sizes.width)
        angles = sizes.random(len(states), sizes.width // 2).repeat(1, 2)
        return _with_backward(partial(function, cos=angles.cos(), sin=angles.sin()), states)

    fused_norm = layers.offset_norm if sizes.has_offset_norm else layers.rms_norm
    check_norm = partial(checks.check_norm, sizes.hidden, *on_device, sizes.has_offset_norm)
    return {
        "RMSNorm": [
            Contender("fused", partial(norm, fused_norm), check_norm),
            Contender(PLAIN, partial(norm, _plain_norm)),
        ],
        "SwiGLU": [
            Contender("fused", partial(swiglu, layers.swiglu), partial(checks.check_swiglu, *on_device)),
            Contender(PLAIN, partial(swiglu, lambda gate, up: silu(gate) * up)),
        ],
        "rotary": [
            Contender(
                "fused",
                partial(rotary, layers.rotary),
                partial(checks.check_rotary, sizes.heads, sizes.width, *on_device),
            ),
            Contender(PLAIN, partial(rotary, layers.reference_rotary)),
        ],
    }


def optimizer_contenders(sizes: Sizes) -> list[Contender]:
    def prepare(**options: Any) -> Call:
        weights = [torch.nn.Parameter(part.clone()) for part in sizes.random(8, LAYER_ELEMENTS // 8).float()]
        for weight in weights:
            weight.grad = weight.detach().clone()
        return torch.optim.AdamW(weights, **options).step

    return [Contender("fused", partial(prepare, fused=True)), Contender(PLAIN, prepare)]


def experts_contenders(
    sizes: Sizes, experts: int, top_k: int, inner: int, tuned: Mapping[int, Tiles] | None = None
) -> list[Contender]:
    """`tuned` has tiles by the number of tokens."""

    def prepare(function: Callable[..., Tensor]) -> Call:
        shapes = (EXPERT_TOKENS, sizes.hidden), (EXPERT_TOKENS, top_k), (experts, 2 * inner, sizes.hidden)
        inputs = [sizes.random(*shape).div_(32) for shape in (*shapes, (experts, sizes.hidden, inner))]
        return _with_backward(partial(function, chosen=sizes.random(EXPERT_TOKENS, experts).topk(top_k)[1]), *inputs)

    def check() -> None:
        chosen = sizes.random(CHECKED_TOKENS, CHECKED_EXPERTS).topk(2).indices
        for tiles in set(tuned.values()) if tuned else [None]:
            checks.check_experts(chosen, CHECKED_EXPERTS, sizes.hidden, inner, sizes.dtype, tiles)

    fused = partial(fused_experts, tiles=nearest_tiles(tuned or {}, EXPERT_TOKENS))
    return [Contender("fused", partial(prepare, fused), check), Contender(PLAIN, partial(prepare, grouped_mm_experts))]


def grouped_mm_experts(hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    """The experts as transformers runs them by default."""
    layer = _empty_experts(*down.shape)
    return torch.func.functional_call(layer, {"gate_up_proj": gate_up, "down_proj": down}, (hidden, chosen, weights))


@cache
def _empty_experts(experts: int, hidden: int, inner: int) -> torch.nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    sizes: Any = {"num_experts": experts, "hidden_size": hidden, "moe_intermediate_size": inner}
    with torch.device("meta"):
        return Qwen3MoeExperts(Qwen3MoeConfig(**sizes | {"experts_implementation": "grouped_mm"}))


def all_contenders(sizes: Sizes, delta: GatedDelta, experts: int, top_k: int, inner: int) -> dict[str, list[Contender]]:
    """The contenders of every operation, by its name. The last three arguments describe the experts."""
    return layer_contenders(sizes) | {
        "Gemma RMSNorm": layer_contenders(replace(sizes, has_offset_norm=True))["RMSNorm"],
        "attention": attention_contenders(sizes),
        "head": head_contenders(sizes),
        "AdamW": optimizer_contenders(sizes),
        "experts": experts_contenders(sizes, experts, top_k, inner),
        "convolution": convolution_contenders(sizes, delta),
        "delta rule": rule_contenders(sizes, delta),
    }


def time_contenders(contenders: Sequence[Contender], device: torch.device) -> dict[str, float]:
    """Each one's best time in seconds, or infinity if it fails to run, as when the GPU has too little free memory.

    They take turns, and the best round counts, because vLLM may be starting on the same GPU. For that reason too,
    the first contender gets more rounds before it loses.
    """
    calls: dict[str, Call] = {}
    seconds = {contender.name: math.inf for contender in contenders}
    for contender in contenders:
        with suppress(Exception):  # The other ranks wait for this one's times.
            (call := contender.prepare())()
            calls[contender.name] = call
    for done in range(MAX_ROUNDS):
        if done >= ROUNDS and (not calls or fastest(seconds) == next(iter(calls))):
            break
        for name, call in calls.items():
            with suppress(Exception):
                seconds[name] = min(seconds[name], _seconds_for(call, device))
    return seconds


def fastest(seconds: Mapping[str, float]) -> str:
    """The first contender that is within the margin of the best time."""
    return next(name for name, each in seconds.items() if each <= MARGIN * min(seconds.values()))


def _seconds_for(call: Call, device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    # With work ahead of it, as in training, the GPU does not wait while Python launches the call's kernels.
    scratch = torch.empty(BACKLOG_BYTES // 4, dtype=torch.float32, device=device)
    for _ in range(BACKLOG_PASSES):
        scratch.zero_()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def as_graph(call: Call, device: torch.device) -> Call:
    """The call, captured in a graph if it runs on a GPU."""
    if device.type == "cpu":
        return call
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    graph.inputs = call  # type: ignore[attr-defined]  # A graph does not keep them alive.
    return graph.replay


def _with_backward(operation: Callable[..., Tensor], *inputs: Tensor) -> Call:
    @torch.enable_grad()
    def call() -> None:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = operation(*leaves)
        torch.autograd.grad(output, leaves, output.detach())

    return call


def _plain_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm as transformers computes it, through float32."""
    exact = hidden.float()
    return weight * (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + epsilon)).to(hidden.dtype)
