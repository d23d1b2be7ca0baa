"""Random expert weights, laid out as vLLM holds them, and their exact values."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from amdllm.tuned.weights import Weights

ROW_PADDING_BYTES = 256


@dataclass(frozen=True)
class ExpertWeights:
    """[experts, outputs, inputs], with two int4 inputs to a byte."""

    stored: Tensor
    scales: Tensor | None
    form: Weights
    zero_points: Tensor | None = None  # [experts, outputs, groups], with two int4 outputs to a byte.

    def exact(self, expert: int) -> Tensor:
        values = self._unpacked(self.stored[expert])
        if self.form.group and self.zero_points is not None:
            values = values - self._unpacked(self.zero_points[expert].T).T.repeat_interleave(self.form.group, 1)
        elif self.form.group:
            values = values - 2 ** (self.form.bits - 1)
        if self.scales is None:
            return values
        scales = self.scales[expert].float()
        if self.form.block_shape:
            rows, columns = self.form.block_shape
            return values * scales.repeat_interleave(rows or 1, 0).repeat_interleave(columns, 1)
        return values * scales.reshape(-1, 1)

    def _unpacked(self, rows: Tensor) -> Tensor:
        return (torch.stack([rows & 15, rows >> 4], dim=-1).flatten(-2) if self.form.bits == 4 else rows).float()


def random_weights(
    size: tuple[int, int, int], form: Weights, fp8: torch.dtype, pads_rows: bool, device: torch.device
) -> ExpertWeights:
    """Scaled so that outputs are about as large as inputs. The scales differ, so that a wrong one shows."""
    experts, outputs, inputs = size
    activations = getattr(torch, form.activations)
    if form.bits == 16:
        stored = torch.empty(size, dtype=activations, device=device).normal_(std=inputs**-0.5)
        if pads_rows and inputs * stored.itemsize % (2 * ROW_PADDING_BYTES) == 0:  # As vLLM does on ROCm.
            stored = pad(stored, (0, ROW_PADDING_BYTES // stored.itemsize))[..., :inputs]
        return ExpertWeights(stored, None, form)

    if form.dtype == "fp8_w8a8":
        stored, spread = torch.randn(size, dtype=activations, device=device).to(fp8), 1.0
    elif form.group:
        stored = torch.randint(256, (experts, outputs, inputs * form.bits // 8), dtype=torch.uint8, device=device)
        spread = 2**form.bits / 12**0.5
    else:
        stored, spread = torch.randint(-127, 128, size, dtype=torch.int8, device=device), 255 / 12**0.5
    scales = (0.5 + torch.rand(experts, *_scales_of_an_expert(outputs, inputs, form), device=device)) / spread
    scales = (scales * inputs**-0.5).to(activations if form.group else torch.float32)
    if not form.has_zero_points:
        return ExpertWeights(stored, scales, form)
    packed = (experts, outputs * form.bits // 8, scales.shape[-1])
    near_the_middle = torch.randint(0x77, 0x79, packed, dtype=torch.uint8, device=device)
    return ExpertWeights(stored, scales, form, near_the_middle)


def _scales_of_an_expert(outputs: int, inputs: int, form: Weights) -> tuple[int, ...]:
    if form.block_shape:
        return outputs // (form.block_shape[0] or 1), inputs // form.block_shape[1]
    if form.dtype == "int8_w8a16":
        return (outputs,)
    return (outputs, 1) if form.per_channel else ()
