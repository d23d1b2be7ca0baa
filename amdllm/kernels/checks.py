"""Compare a fast operation with its float64 reference, in values and gradients, on the device that will run it.

Compiling for a GPU proves no numerics, so every worker does this before it trusts an operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amdllm.kernels import layers
from amdllm.kernels.attention import Attention, Packing, reference_attention
from amdllm.kernels.experts import fused_experts, reference_experts
from amdllm.kernels.experts_tiles import Tiles
from amdllm.kernels.head import Passes, fused_head, reference_head

# Rounding alone stays under a third of these. A wrong index, mask or scale gives errors near 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}

Operation = Callable[..., Sequence[Tensor]]


class MismatchError(ArithmeticError):
    pass


def check_head(passes: Passes, width: int, dtype: torch.dtype, device: torch.device) -> None:
    tokens, vocabulary = 37, 5000  # With the slices below: several blocks in a slice, and a ragged last one.
    passes = replace(passes, slice_elements=tokens * 2304)
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, width, generator=random)
    weight = torch.randn(vocabulary, width, generator=random) * width**-0.5
    labels = torch.randint(vocabulary, (tokens,), generator=random).to(device)
    scale = (1 + torch.rand(tokens, generator=random)).to(device)
    _require_agreement(
        lambda *inputs: fused_head(inputs[0], inputs[1], labels, scale, passes),
        lambda *inputs: reference_head(inputs[0], inputs[1], labels, scale),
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
) -> None:
    packing = Packing.of(torch.tensor([0, 1, 40, 190, 200], device=device))
    if with_prefixes:
        packing = Packing.with_prefixes([140, 3, 1, 39, 10, 7], [None, None, 0, 0, 1, None], device)
    _check_packing(attention, packing, heads, kv_heads, width, 5 if sliding else None, dtype)


def check_long_attention(
    attention: Attention,
    width: int,
    sliding: bool,
    dtype: torch.dtype,
    device: torch.device,
    with_prefixes: bool = False,
) -> None:
    """Long sequences take other kernels, with many blocks of keys. Two heads keep the reference's scores small."""
    packing = Packing.of(torch.tensor([0, 3000, 3500], device=device))
    if with_prefixes:
        packing = Packing.with_prefixes([1500, 1700, 300], [None, 0, 0], device)
    _check_packing(attention, packing, 2, 1, width, 1000 if sliding else None, dtype)


def _check_packing(
    attention: Attention,
    packing: Packing,
    heads: int,
    kv_heads: int,
    width: int,
    window: int | None,
    dtype: torch.dtype,
) -> None:
    tokens, device = int(packing.offsets[-1]), packing.offsets.device
    inputs = _random_tensors([(tokens, count, width) for count in (heads, kv_heads, kv_heads)], dtype, device)

    def bind(function: Callable[..., Tensor], window: int | None) -> Operation:
        return lambda *inputs: [function(*inputs, packing, 0.7 * width**-0.5, window)]

    for each in dict.fromkeys([None, window]):
        _require_agreement(bind(attention, each), bind(reference_attention, each), inputs)


def check_norm(hidden: int, dtype: torch.dtype, device: torch.device) -> None:
    inputs = _random_tensors([(37, hidden), (hidden,)], dtype, device)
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
