"""One rank's MoE layer: run by vLLM with a given config, or in plain float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import relu, silu
from vllm import envs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import fused_moe as kernel
from vllm.platforms import current_platform

from amdllm.tuned.shapes import MoeShape
from amdllm.tuned.tables import Config
from amdllm.tuning.vllm_moe.weights import random_weights

# For a token's distance from float32: above rounding, and well below the 1 or so of a wrong index or scale.
TOLERANCE, TOLERANCE_WITH_8_BIT_ACTIVATIONS = 0.03, 0.2


@dataclass(frozen=True)
class Batch:
    hidden: Tensor
    expert_ids: Tensor  # Among the experts of all ranks.
    expert_weights: Tensor


def random_batch(shape: MoeShape, tokens: int, routing: str, device: torch.device) -> Batch:
    """Under skewed routing, the r-th most popular expert is drawn in proportion to 1 / r."""
    popularity = torch.zeros(shape.routed_over, device=device)
    if routing == "skewed":
        popularity = -(torch.rand(shape.routed_over, device=device).argsort() + 1).log()
    gumbel = -(-torch.rand(tokens, shape.routed_over, device=device).clamp(min=1e-20).log()).log()
    expert_ids = (popularity + gumbel).topk(shape.topk).indices.int()
    hidden = torch.randn(tokens, shape.K, dtype=getattr(torch, shape.weights.activations), device=device)
    return Batch(hidden, expert_ids, torch.randn(tokens, shape.topk, device=device).softmax(-1))


class Layer:
    """On the meta device it holds no memory, and serves to compile the kernels that a real one would launch."""

    def __init__(self, shape: MoeShape, device: torch.device) -> None:
        self.shape = shape
        style = (current_platform.fp8_dtype(), current_platform.is_rocm() and envs.VLLM_ROCM_MOE_PADDING, device)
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
        form = self.shape.weights
        with _as_the_engine_would(config):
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

    def reference(self, batch: Batch) -> Tensor:
        output = torch.zeros_like(batch.hidden, dtype=torch.float32)
        for expert in batch.expert_ids[batch.expert_ids < self.shape.E].unique().tolist():
            tokens, choices = (batch.expert_ids == expert).nonzero(as_tuple=True)
            inner = batch.hidden[tokens].float() @ self.up.exact(expert).T
            inner = silu(inner[:, : self.shape.N]) * inner[:, self.shape.N :] if self.shape.gated else relu(inner) ** 2
            output[tokens] += inner @ self.down.exact(expert).T * batch.expert_weights[tokens, choices, None]
        return output

    def mismatch(self, actual: Tensor, expected: Tensor) -> str | None:
        """Judged by the worst token, as one wrong row in thousands would vanish from a norm of them all."""
        norms = expected.norm(dim=-1)
        error = float(((actual.float() - expected).norm(dim=-1) / norms.clamp(min=norms.mean() + 1e-12)).max())
        allowed = TOLERANCE_WITH_8_BIT_ACTIVATIONS if self.shape.weights.quantises_activations else TOLERANCE
        return None if error < allowed else f"a token is {error:.2g} away from float32, and {allowed} is allowed"


@contextmanager
def _as_the_engine_would(config: Config) -> Iterator[None]:
    """Under expert parallelism, vLLM's function skips the blocks of other ranks' experts. Its engine runs them."""
    align = kernel.moe_align_block_size

    def align_all(*args: Any, ignore_invalid_experts: bool) -> Any:
        return align(*args)

    overriding = fused_moe.override_config(dict(config))
    overriding.__enter__()
    try:
        with mock.patch.object(kernel, "moe_align_block_size", align_all):
            yield
    finally:  # Told of an exception, as `with` would tell it, vLLM leaves the override in place.
        overriding.__exit__(None, None, None)
