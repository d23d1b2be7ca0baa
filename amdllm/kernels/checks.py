"""Compare a fast operation with its float64 reference, in values and gradients, on the device that will run it.

Compiling for a GPU proves no numerics, so every worker does this before it trusts an operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amdllm.kernels import gated_delta, layers
from amdllm.kernels.attention import Attention, Packing, reference_attention
from amdllm.kernels.drafts import draft_tokens, reference_drafts
from amdllm.kernels.experts import fused_experts, reference_experts
from amdllm.kernels.experts_tiles import Tiles
from amdllm.kernels.head import Passes, fused_head, reference_head
from amdllm.kernels.sampling import SampledBatch, sample_and_verify

# Rounding alone stays under a third of these. A wrong index, mask or scale gives errors near 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
MAX_CHI_SQUARE = 30  # Of four counts. A right sampler exceeds it once in a million times.

Operation = Callable[..., Sequence[Tensor]]


class MismatchError(ArithmeticError):
    pass


def check_head(passes: Passes, width: int, dtype: torch.dtype, device: torch.device, cap: float = 0.0) -> None:
    tokens, vocabulary = 37, 5000  # With the slices below: several blocks in a slice, and a ragged last one.
    passes = replace(passes, slice_elements=tokens * 2304)
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, width, generator=random)
    weight = torch.randn(vocabulary, width, generator=random) * width**-0.5 * (cap / 4 if cap else 1)
    labels = torch.randint(vocabulary, (tokens,), generator=random).to(device)
    scale = (1 + torch.rand(tokens, generator=random)).to(device) / (cap / 4 if cap else 1)
    _require_agreement(
        lambda *inputs: fused_head(inputs[0], inputs[1], labels, scale, passes, cap),
        lambda *inputs: reference_head(inputs[0], inputs[1], labels, scale, cap),
        [hidden.to(device, dtype), weight.to(device, dtype)],
    )


def check_attention(
    attention: Attention,
    heads: int,
    kv_heads: int,
    width: int,
    sliding: bool,
    dtype: torch.dtype,
    device: torch.device,
    with_prefixes: bool = False,
    with_sinks: bool = False,
) -> None:
    packing = _short_sequences(device, with_prefixes)
    _check_packing(attention, packing, heads, kv_heads, width, 5 if sliding else None, dtype, with_sinks)


def _short_sequences(device: torch.device, with_prefixes: bool) -> Packing:
    if with_prefixes:
        return Packing.with_prefixes([140, 3, 1, 39, 10, 7], [None, None, 0, 0, 1, None], device)
    return Packing.of(torch.tensor([0, 1, 40, 190, 200], device=device))


def check_long_attention(
    attention: Attention,
    width: int,
    sliding: bool,
    dtype: torch.dtype,
    device: torch.device,
    with_prefixes: bool = False,
    with_sinks: bool = False,
) -> None:
    """Long sequences take other kernels, with many blocks of keys. Two heads keep the reference's scores small."""
    packing = Packing.of(torch.tensor([0, 3000, 3500], device=device))
    if with_prefixes:
        packing = Packing.with_prefixes([1500, 1700, 300], [None, 0, 0], device)
    _check_packing(attention, packing, 2, 1, width, 1000 if sliding else None, dtype, with_sinks)


def _check_packing(
    attention: Attention,
    packing: Packing,
    heads: int,
    kv_heads: int,
    width: int,
    window: int | None,
    dtype: torch.dtype,
    with_sinks: bool,
) -> None:
    tokens, device = int(packing.offsets[-1]), packing.offsets.device
    shapes: list[tuple[int, ...]] = [(tokens, count, width) for count in (heads, kv_heads, kv_heads)]
    inputs = _random_tensors(shapes + [(heads,)] * with_sinks, dtype, device)

    def bind(function: Callable[..., Tensor], window: int | None) -> Operation:
        return lambda *inputs: [function(*inputs[:3], packing, 0.7 * width**-0.5, window, *inputs[3:])]

    for each in dict.fromkeys([None, window]):
        _require_agreement(bind(attention, each), bind(reference_attention, each), inputs)


def check_convolution(
    convolution: gated_delta.Convolution, taps: int, dtype: torch.dtype, device: torch.device
) -> None:
    packing = _short_sequences(device, with_prefixes=True)

    def bind(function: gated_delta.Convolution) -> Operation:
        return lambda inputs, weight: [gated_delta.convolve(function, inputs, weight, packing)]

    inputs = _random_tensors([(sum(packing.lengths), 208), (208, taps)], dtype, device)
    _require_agreement(bind(convolution), bind(gated_delta.plain_convolution), inputs)


def check_rule(rule: gated_delta.Rule, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> None:
    """`shape` is the state's. The library's kernels are built for one, so the check must use the model's."""
    packing = _short_sequences(device, with_prefixes=True)

    def bind(function: gated_delta.Rule) -> Operation:
        return lambda *inputs: [gated_delta.recur(function, inputs, packing)]

    inputs = rule_inputs(sum(packing.lengths), shape, dtype, device)
    _require_agreement(bind(rule), bind(gated_delta.reference_rule), inputs)


def rule_inputs(tokens: int, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    heads, key_width, value_width = shape
    shapes = [(tokens, heads, width) for width in (key_width, key_width, value_width)], [(tokens, heads)] * 2
    *vectors, decay, rate = _random_tensors([*shapes[0], *shapes[1]], dtype, device)
    return [*vectors, -0.05 * decay.float().abs(), rate.sigmoid()]


def check_norm(hidden: int, dtype: torch.dtype, device: torch.device, has_offset: bool = False) -> None:
    inputs = _random_tensors([(37, hidden), (hidden,)], dtype, device)
    if has_offset:
        _check_layer(layers.offset_norm, layers.reference_offset_norm, inputs, epsilon=0.1)
    else:
        _check_layer(layers.rms_norm, layers.reference_rms_norm, inputs, epsilon=0.1)


def check_swiglu(dtype: torch.dtype, device: torch.device) -> None:
    _check_layer(layers.swiglu, layers.reference_swiglu, _random_tensors([(37, 501)] * 2, dtype, device))


def check_rotary(heads: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    states, half = _random_tensors([(37, heads, width), (37, width // 2)], dtype, device)
    angles = half.repeat(1, 2)
    _check_layer(layers.rotary, layers.reference_rotary, [states], cos=angles.cos(), sin=angles.sin())


def _check_layer(
    layer: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: Sequence[Tensor], **constants: Any
) -> None:
    _require_agreement(
        lambda *inputs: [layer(*inputs, **constants)], lambda *inputs: [reference(*inputs, **constants)], inputs
    )


def _random_tensors(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(device, dtype) for shape in shapes]


def check_experts(
    chosen: Tensor, experts: int, hidden: int, inner: int, dtype: torch.dtype, tiles: Tiles | None = None
) -> None:
    drawn: Any = {"generator": torch.Generator(chosen.device).manual_seed(0), "device": chosen.device, "dtype": dtype}
    inputs = [
        torch.randn(len(chosen), hidden, **drawn),
        torch.rand(chosen.shape, **drawn),
        torch.randn(experts, 2 * inner, hidden, **drawn) * hidden**-0.5,
        torch.randn(experts, hidden, inner, **drawn) * inner**-0.5,
    ]
    _require_agreement(
        lambda *inputs: [fused_experts(inputs[0], inputs[1], inputs[2], inputs[3], chosen, tiles)],
        lambda *inputs: [reference_experts(inputs[0], inputs[1], inputs[2], inputs[3], chosen)],
        inputs,
    )


def relative_errors(operation: Operation, reference: Operation, inputs: Sequence[Tensor]) -> list[float]:
    """|actual - expected| / |expected| for each output, then for the gradient of each input."""
    actual = _outputs_and_gradients(operation, inputs)
    expected = _outputs_and_gradients(reference, [tensor.double() for tensor in inputs])
    return [float((ours - exact).norm() / exact.norm()) for ours, exact in zip(actual, expected, strict=True)]


def check_sampling(vocabulary: int, dtype: torch.dtype, device: torch.device) -> None:
    """Draw from four likely tokens, with drafts of the first, and compare the counts and the log-probabilities."""
    requests, ids = 64 if device.type != "cpu" else 4, torch.tensor([0, 1, vocabulary // 2, vocabulary - 1])
    logits = torch.full((2 * requests, vocabulary), -30.0, dtype=dtype, device=device)
    logits[:, ids] = torch.tensor([1.0, 0.0, -0.5, 0.5], dtype=dtype, device=device)
    expected, counts = logits[0].double().log_softmax(0).cpu(), torch.zeros(vocabulary)
    with device:
        rows, slots, ones = torch.arange(2 * requests), torch.arange(requests), torch.ones(requests)
        starts, drafts = torch.arange(0, 2 * requests + 1, 2).int(), torch.zeros_like(rows).int()
    for repeat in range(requests // 4):
        batch = SampledBatch(starts, rows, drafts, rows % 2, slots, ones.int(), ones, slots + repeat * requests, 2)
        sampled = sample_and_verify(logits, logits, batch)
        first = sampled.tokens[:, 0].cpu()
        if not torch.equal(sampled.counts.cpu(), 1 + (first == 0).int()):
            raise MismatchError("it keeps a wrong draft, or drops a right one")
        require_close(sampled.row_log_probs[::2, 0].cpu(), expected[first].float())
        counts += first.bincount(minlength=vocabulary)
    wanted = counts.sum() * expected[ids].exp()
    if counts[ids].sum() < counts.sum() or ((counts[ids] - wanted) ** 2 / wanted).sum() > MAX_CHI_SQUARE:
        raise MismatchError("its tokens do not follow the logits")


def check_drafts(device: torch.device) -> None:
    tokens = torch.randint(4, (3, 1200), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)
    lengths = torch.tensor([1200, 5, 700], dtype=torch.int32, device=device)
    inputs = tokens, lengths, torch.tensor([[0, 1], [1, 2], [2, -1]], device=device), 7
    if not torch.equal(draft_tokens(*inputs), reference_drafts(*inputs)):
        raise MismatchError("its drafts differ from the reference's")


def require_close(found: Tensor, expected: Tensor) -> None:
    error, tolerance = (found.double() - expected).norm() / expected.double().norm(), TOLERANCE[found.dtype]
    if not error < tolerance:  # Written so that NaN fails.
        raise MismatchError(f"it is {error:.1e} away from its reference, and {tolerance:.0e} is allowed")


def _require_agreement(operation: Operation, reference: Operation, inputs: Sequence[Tensor]) -> None:
    tolerance = TOLERANCE[inputs[0].dtype]
    for error in relative_errors(operation, reference, inputs):
        if not error < tolerance:  # Written so that NaN fails.
            raise MismatchError(f"it is {error:.1e} away from float64, and {tolerance:.0e} is allowed")


@torch.enable_grad()
def _outputs_and_gradients(operation: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = operation(*inputs)
    random = torch.Generator().manual_seed(1)
    upstream = [torch.randn(output.shape, generator=random).to(output) for output in outputs]
    return [tensor.detach().double() for tensor in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))]
