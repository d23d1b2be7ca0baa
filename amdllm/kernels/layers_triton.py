"""The kernels of `layers.py`, in Triton, on contiguous tensors.

They are bound by memory bandwidth, so one setting serves CUDA and ROCm without tuning.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
NUM_WARPS = 4
NORM_TILES = 32  # A program of the norm's backward pass covers this many tiles of rows.
NORM_ELEMENTS_A_WARP, MAX_NORM_WARPS = 512, 16


def offset_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    output, rows, tile = torch.empty_like(hidden), hidden.numel() // len(weight), norm_tile(len(weight))
    offset_norm_kernel[(triton.cdiv(rows, tile["ROWS"]),)](hidden, weight, output, epsilon, rows, **tile)
    return output


def offset_norm_gradients(hidden: Tensor, weight: Tensor, d_output: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    d_hidden, rows, tile = torch.empty_like(hidden), hidden.numel() // len(weight), norm_tile(len(weight))
    shares = weight.new_empty(triton.cdiv(rows, NORM_TILES * tile["ROWS"]), len(weight), dtype=torch.float32)
    offset_norm_gradients_kernel[(len(shares),)](
        hidden, weight, d_output, d_hidden, shares, epsilon, rows, TILES=NORM_TILES, **tile
    )
    return d_hidden, shares.sum(0).to(weight.dtype)


def norm_tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    warps = min(max(columns // NORM_ELEMENTS_A_WARP, NUM_WARPS), MAX_NORM_WARPS)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": max(BLOCK // columns, 1), "num_warps": warps}


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output, count = torch.empty_like(gate), gate.numel()
    swiglu_kernel[(triton.cdiv(count, BLOCK),)](gate, up, output, count, BLOCK=BLOCK, num_warps=NUM_WARPS)
    return output


def swiglu_gradients(gate: Tensor, up: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
    grid = (triton.cdiv(count, BLOCK),)
    swiglu_gradients_kernel[grid](gate, up, d_output, d_gate, d_up, count, BLOCK=BLOCK, num_warps=NUM_WARPS)
    return d_gate, d_up


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    output, rows, width = torch.empty_like(heads), heads.shape[:2].numel(), heads.shape[2]
    tile = rotary_tile(width)
    grid = (triton.cdiv(rows, tile["ROWS"]),)
    rotate_kernel[grid](heads, cos, sin, output, direction, rows, heads.shape[1], **tile, num_warps=NUM_WARPS)
    return output


def rotary_tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width // 2)
    return {"HALF": width // 2, "COLUMNS": columns, "ROWS": max(BLOCK // columns, 1)}


@triton.jit
def _normed(
    inputs: tl.tensor, tile: tl.tensor, epsilon: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return a tile's normalised rows, each row's 1 / RMS, and the tile's offsets and mask."""
    row, column = (tile * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(inputs + at, mask=inside, other=0.0).to(tl.float32)
    factor = tl.where(row < rows, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon), 0.0)
    return values * factor, factor, at, inside


@triton.jit(do_not_specialize=["rows"])
def offset_norm_kernel(
    inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, epsilon: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    scale = 1 + tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    normed, _, at, inside = _normed(inputs, tl.program_id(0), epsilon, rows, WIDTH, COLUMNS, ROWS)
    tl.store(outputs + at, (normed * scale).to(outputs.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def offset_norm_gradients_kernel(
    inputs: tl.tensor, weight: tl.tensor, d_outputs: tl.tensor, d_inputs: tl.tensor, shares: tl.tensor,
    epsilon: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    column, d_weight = tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
    scale = 1 + tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    for tile in range(tl.program_id(0) * TILES, (tl.program_id(0) + 1) * TILES):
        normed, factor, at, inside = _normed(inputs, tile, epsilon, rows, WIDTH, COLUMNS, ROWS)
        d_output = tl.load(d_outputs + at, mask=inside, other=0.0).to(tl.float32)
        d_weight += d_output * normed
        d_normed = d_output * scale
        d_input = factor * (d_normed - normed * tl.sum(d_normed * normed, 1, keep_dims=True) / WIDTH)
        tl.store(d_inputs + at, d_input.to(d_inputs.dtype.element_ty), mask=inside)
    share = shares + tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(share + column, tl.sum(d_weight, 0, keep_dims=True), mask=column < WIDTH)


@triton.jit
def swiglu_kernel(gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(gates + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(outputs + at, (gate * tl.sigmoid(gate) * up).to(outputs.dtype.element_ty), mask=inside)


@triton.jit
def swiglu_gradients_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    d_outputs: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(gates + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + at, mask=inside, other=0.0).to(tl.float32)
    d_output = tl.load(d_outputs + at, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    d_gate = d_output * up * sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(d_gates + at, d_gate.to(d_gates.dtype.element_ty), mask=inside)
    tl.store(d_ups + at, (d_output * gate * sigmoid).to(d_ups.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "heads"])
def rotate_kernel(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    direction: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    at, angle = row.to(tl.int64) * 2 * HALF + column, (row // heads).to(tl.int64) * 2 * HALF + column
    cos = tl.load(cosines + angle, mask=inside, other=0.0).to(tl.float32)
    sin = tl.load(sines + angle, mask=inside, other=0.0).to(tl.float32) * direction
    first = tl.load(inputs + at, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(inputs + at + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(outputs + at, (first * cos - second * sin).to(outputs.dtype.element_ty), mask=inside)
    tl.store(outputs + at + HALF, (second * cos + first * sin).to(outputs.dtype.element_ty), mask=inside)
