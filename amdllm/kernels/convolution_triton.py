"""A gated-delta layer's causal depthwise convolution and SiLU, in Triton.

`taps` is [taps, channels], with the current token's last. A tap is skipped if it reaches before position 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, BLOCK = 32, 64  # With more, the masks of an unaligned width spill Instinct's scalar registers.
NUM_WARPS = 8


def convolve(inputs: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    output = torch.empty_like(inputs)
    _launch(convolution_kernel, inputs, taps, positions, output)
    return output


def gradients(inputs: Tensor, taps: Tensor, positions: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor]:
    """Each block of rows writes its own share of the taps' gradient, so that their sum has a fixed order."""
    d_sums, d_inputs = torch.empty_like(inputs), torch.empty_like(inputs)
    shares = taps.new_empty(triton.cdiv(len(inputs), ROWS), *taps.shape, dtype=torch.float32)
    _launch(convolution_taps_kernel, inputs, taps, positions, d_output, d_sums, shares)
    _launch(convolution_inputs_kernel, d_sums, taps, positions, d_inputs)
    return d_inputs, shares.sum(0).to(taps.dtype)


def _launch(kernel: triton.JITFunction, values: Tensor, taps: Tensor, *others: Tensor) -> None:
    tokens, width = values.shape
    grid = (triton.cdiv(tokens, ROWS), triton.cdiv(width, BLOCK))
    kernel[grid](values, taps, *others, tokens, width, TAPS=len(taps), ROWS=ROWS, BLOCK=BLOCK, num_warps=NUM_WARPS)


@triton.jit(do_not_specialize=["tokens"])
def convolution_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns, places, inside = _tile(tokens, width, ROWS, BLOCK)
    position = tl.load(positions + rows, mask=rows < tokens, other=0)[:, None]
    sums = _sums(inputs + places, taps, columns, position, inside, width, TAPS)
    tl.store(output + places, (sums * tl.sigmoid(sums)).to(output.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def convolution_taps_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    d_output: tl.tensor,
    d_sums: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns, places, inside = _tile(tokens, width, ROWS, BLOCK)
    position = tl.load(positions + rows, mask=rows < tokens, other=0)[:, None]
    sums = _sums(inputs + places, taps, columns, position, inside, width, TAPS)
    gate = tl.sigmoid(sums)
    d_sum = tl.load(d_output + places, mask=inside, other=0.0).to(tl.float32) * gate * (1 + sums * (1 - gate))
    tl.store(d_sums + places, d_sum.to(d_sums.dtype.element_ty), mask=inside)
    for lag in range(TAPS):
        earlier = tl.load(inputs + places - lag * width, mask=inside & (position >= lag), other=0.0)
        share = shares + (tl.program_id(0) * TAPS + TAPS - 1 - lag).to(tl.int64) * width
        tl.store(share + columns, tl.sum(d_sum * earlier, 0), mask=columns < width)


@triton.jit(do_not_specialize=["tokens"])
def convolution_inputs_kernel(
    d_sums: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    d_inputs: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns, places, inside = _tile(tokens, width, ROWS, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in range(TAPS):
        is_read = tl.load(positions + rows + lag, mask=rows + lag < tokens, other=-1)[:, None] >= lag
        later = tl.load(d_sums + places + lag * width, mask=inside & is_read, other=0.0)
        total += later.to(tl.float32) * _tap(taps, columns, width, TAPS - 1 - lag)
    tl.store(d_inputs + places, total.to(d_inputs.dtype.element_ty), mask=inside)


@triton.jit
def _tile(tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return rows, columns, places, (rows < tokens)[:, None] & (columns < width)[None, :]


@triton.jit
def _sums(
    current: tl.tensor,
    taps: tl.tensor,
    columns: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros(inside.shape, tl.float32)
    for lag in range(TAPS):
        earlier = tl.load(current - lag * width, mask=inside & (position >= lag), other=0.0)
        sums += earlier.to(tl.float32) * _tap(taps, columns, width, TAPS - 1 - lag)
    return sums


@triton.jit
def _tap(taps: tl.tensor, columns: tl.tensor, width: tl.tensor, number: tl.tensor) -> tl.tensor:
    return tl.load(taps + number * width + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
