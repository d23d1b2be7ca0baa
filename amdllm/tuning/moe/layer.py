"""One rank's MoE layer: run by vLLM with a given config, or in plain float32."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad, relu, silu
from vllm.model_executor.layers.fused_moe import fused_moe as kernel
from vllm.platforms import current_platform

from amdllm.patches.vllm import AITER_OPS, moe_kernel_as_in_engine
from amdllm.patches.vllm_experts import stored_row_stride
from amdllm.tuned_files.moe.files import Config
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuned_files.moe.weights import Weights
from amdllm.tuning.batches import Batch
from amdllm.tuning.runner import worst_row_error
from amdllm.tuning.trials import AITER_CONFIG

# Of a token's relative error against float32: above rounding, and well below the 1 or so of a wrong index or scale.
TOLERANCE, TOLERANCE_WITH_8_BIT_ACTIVATIONS = 0.03, 0.2


@dataclass(frozen=True)
class ExpertWeights:
    """One projection's weights as vLLM stores them: [experts, outputs, inputs], with two int4 inputs to a byte."""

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


def random_weights(size: tuple[int, int, int], form: Weights, fp8: torch.dtype, device: torch.device) -> ExpertWeights:
    """Random weights that keep the size of their inputs. The scales differ, so that a wrong one shows."""
    experts, outputs, inputs = size
    activations = getattr(torch, form.activations)
    if form.bits == 16:
        rows = torch.empty(experts, outputs, stored_row_stride(inputs, activations), dtype=activations, device=device)
        return ExpertWeights(rows.normal_(std=inputs**-0.5)[..., :inputs], None, form)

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


class Layer:
    """An MoE layer with random weights. On the meta device it holds no memory, and serves to compile its kernels."""

    def __init__(self, shape: MoeShape, device: torch.device) -> None:
        self.shape = shape
        style = (current_platform.fp8_dtype(), device)
        self.up = random_weights((shape.E, shape.up_features, shape.K), shape.weights, *style)
        self.down = random_weights((shape.E, shape.K, shape.N), shape.weights, *style)
        self._expert_map = None
        if shape.routed_over != shape.E:  # This rank has the first experts, and tokens choose among all.
            numbers = torch.arange(shape.routed_over, dtype=torch.int32, device=device)
            self._expert_map = numbers.where(numbers < shape.E, -1)

    @property
    def nbytes(self) -> int:
        return self.up.stored.nbytes + self.down.stored.nbytes

    def run(self, batch: Batch, config: Config) -> Tensor:
        if config == AITER_CONFIG:
            return self._run_on_aiter(batch)
        form = self.shape.weights
        with moe_kernel_as_in_engine(config):
            return kernel.fused_experts_impl(
                batch.hidden,
                self.up.stored,
                self.down.stored,
                batch.expert_weights,
                batch.expert_ids,
                activation="silu" if self.shape.gated else "relu2_no_mul",
                per_channel_quant=form.per_channel,
                global_num_experts=self.shape.routed_over,
                expert_map=self._expert_map,
                w1_scale=self.up.scales,
                w2_scale=self.down.scales,
                w1_zp=self.up.zero_points,
                w2_zp=self.down.zero_points,
                block_shape=form.block_list,
                **({f"use_{form.dtype}": True} if form.bits < 16 else {}),
            )

    def _run_on_aiter(self, batch: Batch) -> Tensor:
        from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import QuantMethod

        form, (up, down, expert_mask) = self.shape.weights, self._as_aiter_stores_it
        scaling = "BLOCK_128x128" if form.block_shape else "PER_TOKEN" if form.per_channel else "PER_TENSOR"
        return AITER_OPS.get().fused_moe(
            batch.hidden, up, down, batch.expert_weights, batch.expert_ids, expert_mask=expert_mask,
            quant_method=QuantMethod["NO" if form.bits == 16 else scaling].value,
            w1_scale=self.up.scales, w2_scale=self.down.scales,
        )  # fmt: skip

    @cached_property
    def _as_aiter_stores_it(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The shuffled weights, and under expert parallelism a mask of this rank's experts with a last entry of 0."""
        up, down = AITER_OPS.get().shuffle_weights(self.up.stored.contiguous(), self.down.stored.contiguous())
        up.is_shuffled = down.is_shuffled = True
        return up, down, None if self._expert_map is None else pad((self._expert_map >= 0).int(), (0, 1))

    def reference(self, batch: Batch) -> Tensor:
        output = torch.zeros_like(batch.hidden, dtype=torch.float32)
        for expert in batch.expert_ids[batch.expert_ids < self.shape.E].unique().tolist():
            tokens, choices = (batch.expert_ids == expert).nonzero(as_tuple=True)
            inner = batch.hidden[tokens].float() @ self.up.exact(expert).T
            inner = silu(inner[:, : self.shape.N]) * inner[:, self.shape.N :] if self.shape.gated else relu(inner) ** 2
            output[tokens] += inner @ self.down.exact(expert).T * batch.expert_weights[tokens, choices, None]
        return output

    def mismatch(self, actual: Tensor, expected: Tensor) -> str | None:
        """Describe the worst token's error if it is too large."""
        error = worst_row_error(actual, expected)
        allowed = TOLERANCE_WITH_8_BIT_ACTIVATIONS if self.shape.weights.quantises_activations else TOLERANCE
        return None if error < allowed else f"a token is {error:.2g} away from float32, and {allowed} is allowed"
