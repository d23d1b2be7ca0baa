"""A gated-delta layer's causal depthwise convolution and SiLU, in Triton.

`taps` is [taps, channels] and `sources` is [taps, tokens], both with the current token's first. A source is the row of
the input that a tap reads for a token, or -1 for none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, BLOCK = 32, 64  # With more, the masks of an unaligned width spill Instinct's scalar registers.
TILES = 8  # A program of the taps' gradient covers this many tiles of rows, and sums across its warps only once.
NUM_WARPS = 8


def convolve(inputs: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
    output = torch.empty_like(inputs)
    _launch(convolution_kernel, ROWS, inputs, taps, sources, output)
    return output


def gradients(inputs: Tensor, taps: Tensor, sources: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the inputs, of the taps, and of the sums before SiLU.

    The inputs' gradient lacks the `prefix_reads` of `ReceptiveFields`, which the caller adds. Each program writes its
    own share of the taps' gradient, so that their sum has a fixed order.
    """
    d_sums, d_inputs = torch.empty_like(inputs), torch.empty_like(inputs)
    shares = taps.new_empty(triton.cdiv(len(inputs), TILES * ROWS), *taps.shape, dtype=torch.float32)
    _launch(convolution_taps_kernel, TILES * ROWS, inputs, taps, sources, d_output, d_sums, shares, TILES=TILES)
    _launch(convolution_inputs_kernel, ROWS, d_sums, taps, sources, d_inputs)
    return d_inputs, shares.sum(0).to(taps.dtype), d_sums


def _launch(kernel: triton.JITFunction, rows: int, values: Tensor, taps: Tensor, *others: Tensor, **more: int) -> None:
    tokens, width = values.shape
    kernel[triton.cdiv(width, BLOCK), triton.cdiv(tokens, rows)](
        values, taps, *others, tokens, width, TAPS=len(taps), ROWS=ROWS, BLOCK=BLOCK, **more, num_warps=NUM_WARPS
    )


@triton.jit(do_not_specialize=["tokens"])
def convolution_kernel(
    inputs: tl.tensor, taps: tl.tensor, sources: tl.tensor, output: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, places, inside = _tile(tl.program_id(1), tokens, width, ROWS, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in tl.static_range(TAPS):
        sums += _earlier(inputs, sources, lag, rows, columns, tokens, width) * _tap(taps, lag, columns, width)
    tl.store(output + places, (sums * tl.sigmoid(sums)).to(output.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def convolution_taps_kernel(
    inputs: tl.tensor, taps: tl.tensor, sources: tl.tensor, d_output: tl.tensor, d_sums: tl.tensor, shares: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    totals = (tl.zeros((ROWS, BLOCK), tl.float32),) * TAPS
    for tile in range(TILES):
        rows, columns, places, inside = _tile(tl.program_id(1) * TILES + tile, tokens, width, ROWS, BLOCK)
        read, added = (), ()  # type: tuple, tuple
        sums = tl.zeros((ROWS, BLOCK), tl.float32)
        for lag in tl.static_range(TAPS):
            read += (_earlier(inputs, sources, lag, rows, columns, tokens, width),)
            sums += read[lag] * _tap(taps, lag, columns, width)
        gate = tl.sigmoid(sums)
        d_sum = tl.load(d_output + places, mask=inside, other=0.0).to(tl.float32) * gate * (1 + sums * (1 - gate))
        tl.store(d_sums + places, d_sum.to(d_sums.dtype.element_ty), mask=inside)
        for lag in tl.static_range(TAPS):
            added += (totals[lag] + d_sum * read[lag],)
        totals = added
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for lag in tl.static_range(TAPS):
        share = shares + (tl.program_id(1) * TAPS + lag).to(tl.int64) * width
        tl.store(share + columns, tl.sum(totals[lag], 0), mask=columns < width)


@triton.jit(do_not_specialize=["tokens"])
def convolution_inputs_kernel(
    d_sums: tl.tensor, taps: tl.tensor, sources: tl.tensor, d_inputs: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, places, inside = _tile(tl.program_id(1), tokens, width, ROWS, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in tl.static_range(TAPS):
        is_read = tl.load(sources + lag * tokens + rows + lag, mask=rows + lag < tokens, other=-1) == rows
        later = tl.load(d_sums + places + lag * width, mask=inside & is_read[:, None], other=0.0)
        total += later.to(tl.float32) * _tap(taps, lag, columns, width)
    tl.store(d_inputs + places, total.to(d_inputs.dtype.element_ty), mask=inside)


@triton.jit
def _tile(number: tl.tensor, tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    rows, columns = number * ROWS + tl.arange(0, ROWS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return rows, columns, places, (rows < tokens)[:, None] & (columns < width)[None, :]


@triton.jit
def _earlier(
    inputs: tl.tensor, sources: tl.tensor, lag: tl.constexpr, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    source = tl.load(sources + lag * tokens + rows, mask=rows < tokens, other=-1)[:, None]
    places = source.to(tl.int64) * width + columns[None, :]
    return tl.load(inputs + places, mask=(source >= 0) & (columns < width)[None, :], other=0.0).to(tl.float32)


@triton.jit
def _tap(taps: tl.tensor, lag: tl.constexpr, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(taps + lag * width + columns[None, :], mask=columns[None, :] < width, other=0.0).to(tl.float32)
