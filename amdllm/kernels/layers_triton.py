"""SwiGLU and the rotary embedding in Triton, on contiguous tensors. `layers.py` holds them in plain PyTorch.

They are bound by memory bandwidth, so one setting serves CUDA and ROCm without tuning.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
NUM_WARPS = 4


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
