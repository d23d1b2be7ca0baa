"""The grouped GEMMs of `experts.py`, in Triton.

Rows are slots in the order of their experts. The host never learns the experts' loads, so a grid covers the worst
case, and each program finds its own expert.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from amdllm.kernels.experts_routing import Routing
from amdllm.kernels.experts_tiles import SIDES, Tile

# This many row tiles take each column tile in turn, so that large weights stay in the cache.
GROUP = tl.constexpr(8)


def gate_up(
    hidden: Tensor, matrices: Tensor, weights: Tensor, routing: Routing, tile: Tile, keeps: bool = True
) -> tuple[Tensor, Tensor]:
    """Each row's gate and up values if it `keeps` them, and its activations times the router's weight."""
    rows, inner = len(routing.slots), matrices.shape[1] // 2
    gates_and_ups, activations = hidden.new_empty(rows * keeps, 2 * inner), hidden.new_empty(rows, inner)
    gate_up_kernel[_grid(routing, len(matrices), 2 * inner, tile)](
        hidden, matrices, weights, gates_and_ups, activations, routing.slots, routing.tokens, routing.bounds,
        HIDDEN=hidden.shape[1], INNER=inner, KEEPS=keeps, EXPERTS=len(routing.bounds) - 1, **_settings(tile),
    )  # fmt: skip
    return gates_and_ups, activations


def product(inputs: Tensor, matrices: Tensor, routing: Routing, tile: Tile, gathers: bool = False) -> Tensor:
    """Each row times its expert's matrix, in the order of the flattened top-k.

    With `gathers`, the inputs are by token, and the outputs stay in the order of the rows.
    """
    experts, length, width = matrices.shape
    output = inputs.new_empty(len(routing.slots), width)
    product_kernel[_grid(routing, experts, width, tile)](
        inputs, matrices, output, routing.slots, routing.tokens, routing.bounds, LENGTH=length, WIDTH=width,
        IS_TRANSPOSED=not matrices.is_contiguous(), GATHERS=gathers, EXPERTS=len(routing.bounds) - 1,
        **_settings(tile),
    )  # fmt: skip
    return output


def activation_gradients(
    d_activations: Tensor, gates_and_ups: Tensor, weights: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the gate and up values, the weighted activations, and the router's gradients.

    The first two take the places of `gates_and_ups` and `d_activations`.
    Fused into the preceding GEMM, this work takes so many registers that the GEMM runs at half its speed.
    """
    d_weights, (rows, inner) = torch.empty_like(weights), d_activations.shape
    activation_gradients_kernel[(rows,)](
        d_activations, gates_and_ups, weights, d_weights, routing.slots,
        INNER=inner, COLUMNS=min(triton.next_power_of_2(inner), 1024),
    )  # fmt: skip
    return gates_and_ups, d_activations, d_weights


def weight_gradients(by_row: Tensor, by_token: Tensor, output: Tensor, routing: Routing, tile: Tile) -> None:
    """Write each expert's sum, over its rows, of the outer product of `by_row` and `by_token`."""
    experts, height, width = output.shape
    grid = (triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns), experts)
    weight_gradients_kernel[grid](
        by_row, by_token, output, routing.tokens, routing.bounds,
        HEIGHT=height, WIDTH=width, IS_TRANSPOSED=not output.is_contiguous(), **_settings(tile),
    )  # fmt: skip


def _grid(routing: Routing, experts: int, width: int, tile: Tile) -> tuple[int]:
    row_tiles = len(routing.slots) // tile.rows + min(experts, len(routing.slots))
    return (triton.cdiv(row_tiles, GROUP.value) * GROUP.value * triton.cdiv(width, tile.columns),)


def _settings(tile: Tile) -> dict[str, Any]:
    return {name.upper() if name in SIDES else name: each for name, each in tile._asdict().items() if each is not None}


@triton.jit
def _find_tile(
    bounds: tl.tensor, WIDTH: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its first row, the end of that expert's rows, and its tile of columns."""
    in_group = GROUP * tl.cdiv(WIDTH, COLUMNS)
    row_tile = tl.program_id(0) // in_group * GROUP + tl.program_id(0) % GROUP
    experts = tl.arange(0, EXPERTS)
    starts, ends = tl.load(bounds + experts), tl.load(bounds + experts + 1)
    tiles = tl.cdiv(ends - starts, ROWS)
    within = row_tile - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (within >= 0) & (within < tiles)  # All false in a surplus program.
    expert, end = tl.sum(tl.where(is_mine, experts, 0)), tl.sum(tl.where(is_mine, ends, 0))
    first = tl.sum(tl.where(is_mine, starts + within * ROWS, 0))
    return expert.to(tl.int64), first, end, tl.program_id(0) % in_group // GROUP


@triton.jit
def _product(
    lefts: tl.tensor, rights: tl.tensor, STRIDE: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`lefts` point to the starts of rows, and `rights` to those of columns whose values are STRIDE apart."""
    steps = tl.arange(0, DEPTH)
    left_at, right_at = lefts[:, None] + steps[None, :], rights[None, :] + steps[:, None] * STRIDE
    total = tl.zeros((lefts.shape[0], rights.shape[0]), tl.float32)
    for done in range(0, LENGTH, DEPTH):
        if LENGTH % DEPTH == 0:
            left, right = tl.load(left_at), tl.load(right_at)
        else:
            left = tl.load(left_at, mask=steps[None, :] < LENGTH - done, other=0.0)
            right = tl.load(right_at, mask=steps[:, None] < LENGTH - done, other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        left_at, right_at = left_at + DEPTH, right_at + DEPTH * STRIDE
    return total


@triton.jit
def _wrapped(columns: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Columns past the edge are computed from others, and never stored."""
    return columns if WIDTH % TILE == 0 else columns % WIDTH


@triton.jit
def gate_up_kernel(
    hidden: tl.tensor, matrices: tl.tensor, weights: tl.tensor, gates_and_ups: tl.tensor, activations: tl.tensor,
    slots: tl.tensor, tokens: tl.tensor, bounds: tl.tensor, HIDDEN: tl.constexpr, INNER: tl.constexpr,
    KEEPS: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column_tile = _find_tile(bounds, 2 * INNER, EXPERTS, ROWS, COLUMNS)
    if first >= end:
        return
    rows = first + tl.arange(0, ROWS)
    token = tl.load(tokens + rows, mask=rows < end, other=0).to(tl.int64)
    # Gate and up alternate, so that one GEMM makes both and each thread ends up holding a pair.
    paired = _wrapped(column_tile * COLUMNS + tl.arange(0, COLUMNS), 2 * INNER, COLUMNS)
    matrix_rows = matrices + expert * (2 * INNER * HIDDEN) + (paired // 2 + paired % 2 * INNER) * HIDDEN
    both = _product(hidden + token * HIDDEN, matrix_rows, 1, HIDDEN, DEPTH).to(hidden.dtype.element_ty)
    gate, up = tl.split(tl.reshape(both, (ROWS, COLUMNS // 2, 2)))

    columns = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    inside, row_at = (rows < end)[:, None] & (columns < INNER)[None, :], rows.to(tl.int64)[:, None] * INNER
    if KEEPS:
        tl.store(gates_and_ups + 2 * row_at + columns[None, :], gate, mask=inside)
        tl.store(gates_and_ups + 2 * row_at + INNER + columns[None, :], up, mask=inside)
    weight = tl.load(weights + tl.load(slots + rows, mask=rows < end, other=0)).to(tl.float32)
    activation = gate.to(tl.float32) * tl.sigmoid(gate.to(tl.float32)) * up.to(tl.float32) * weight[:, None]
    tl.store(activations + row_at + columns[None, :], activation.to(gate.dtype), mask=inside)


@triton.jit
def product_kernel(
    inputs: tl.tensor, matrices: tl.tensor, outputs: tl.tensor, slots: tl.tensor, tokens: tl.tensor, bounds: tl.tensor,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, IS_TRANSPOSED: tl.constexpr, GATHERS: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column_tile = _find_tile(bounds, WIDTH, EXPERTS, ROWS, COLUMNS)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    sources = tl.load(tokens + rows, mask=rows < end, other=0) if GATHERS else tl.minimum(rows, end - 1)
    lefts, matrix = inputs + sources.to(tl.int64) * LENGTH, matrices + expert * (LENGTH * WIDTH)
    if IS_TRANSPOSED:
        total = _product(lefts, matrix + _wrapped(columns, WIDTH, COLUMNS) * LENGTH, 1, LENGTH, DEPTH)
    else:
        total = _product(lefts, matrix + _wrapped(columns, WIDTH, COLUMNS), WIDTH, LENGTH, DEPTH)
    targets = rows if GATHERS else tl.load(slots + rows, mask=rows < end, other=0)
    at, inside = (
        targets.to(tl.int64)[:, None] * WIDTH + columns[None, :],
        (rows < end)[:, None] & (columns < WIDTH)[None, :],
    )
    tl.store(outputs + at, total.to(outputs.dtype.element_ty), mask=inside)


@triton.jit
def activation_gradients_kernel(
    d_activations: tl.tensor, gates_and_ups: tl.tensor, weights: tl.tensor, d_weights: tl.tensor, slots: tl.tensor,
    INNER: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    slot, row_at = tl.load(slots + tl.program_id(0)), tl.program_id(0).to(tl.int64) * INNER
    weight, d_weight = tl.load(weights + slot).to(tl.float32), tl.zeros((COLUMNS,), tl.float32)
    dtype: tl.constexpr = d_activations.dtype.element_ty
    for done in range(0, INNER, COLUMNS):
        columns = done + tl.arange(0, COLUMNS)
        inside, gate_at = columns < INNER, 2 * row_at + columns
        d_weighted = tl.load(d_activations + row_at + columns, mask=inside, other=0.0).to(tl.float32)
        gate = tl.load(gates_and_ups + gate_at, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(gates_and_ups + gate_at + INNER, mask=inside, other=0.0).to(tl.float32)
        sigmoid, d_activation = tl.sigmoid(gate), d_weighted * weight
        silu = gate * sigmoid
        d_weight += d_weighted * silu * up
        tl.debug_barrier()  # Several threads may hold one value, and all must have read it before it is overwritten.
        tl.store(d_activations + row_at + columns, (silu * up * weight).to(dtype), mask=inside)
        tl.store(gates_and_ups + gate_at, (d_activation * up * (sigmoid + silu * (1 - sigmoid))).to(dtype), mask=inside)
        tl.store(gates_and_ups + gate_at + INNER, (d_activation * silu).to(dtype), mask=inside)
    tl.store(d_weights + slot, tl.sum(d_weight).to(d_weights.dtype.element_ty))


@triton.jit
def weight_gradients_kernel(
    by_row: tl.tensor, by_token: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, bounds: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, IS_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, across = tl.program_id(1), tl.cdiv(WIDTH, COLUMNS)
    lines = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    lefts, rights = (
        by_row + _wrapped(lines, HEIGHT, ROWS)[:, None],
        by_token + _wrapped(columns, WIDTH, COLUMNS)[None, :],
    )
    total, end = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        token = tl.load(tokens + rows, mask=rows < end, other=0).to(tl.int64)
        left = tl.load(lefts + rows.to(tl.int64)[None, :] * HEIGHT, mask=(rows < end)[None, :], other=0.0)
        right = tl.load(rights + token[:, None] * WIDTH, mask=(rows < end)[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    at = columns[None, :] * HEIGHT + lines[:, None] if IS_TRANSPOSED else lines[:, None] * WIDTH + columns[None, :]
    inside = (lines < HEIGHT)[:, None] & (columns < WIDTH)[None, :]
    tl.store(outputs + expert.to(tl.int64) * (HEIGHT * WIDTH) + at, total.to(outputs.dtype.element_ty), mask=inside)
