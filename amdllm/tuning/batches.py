"""Random tokens for a trial, with the experts that they choose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.trials import Routing


@dataclass(frozen=True)
class Batch:
    hidden: Tensor
    expert_ids: Tensor  # Among the experts of all ranks.
    expert_weights: Tensor


def random_batch(shape: MoeShape, tokens: int, routing: Routing, device: torch.device) -> Batch:
    gumbel = -(-torch.rand(tokens, shape.routed_over, device=device).clamp(min=1e-20).log()).log()
    expert_ids = (_popularity(shape, routing).log().to(device) + gumbel).topk(shape.topk).indices.int()
    hidden = torch.randn(tokens, shape.K, dtype=getattr(torch, shape.weights.activations), device=device)
    return Batch(hidden, expert_ids, torch.randn(tokens, shape.topk, device=device).softmax(-1))


def _popularity(shape: MoeShape, routing: Routing) -> Tensor:
    """The odds of drawing each expert. Under skewed routing, the r-th most popular has 1 / r."""
    if routing == "uniform":
        return torch.ones(shape.routed_over)
    if routing == "skewed":
        return 1 / (torch.randperm(shape.routed_over) + 1)
    loads = torch.tensor(routing[int(torch.randint(len(routing), ()))], dtype=torch.float32)
    # A token draws without replacement, so an expert that a share s of the tokens chose needs odds of -log(1 - s).
    share = (loads * shape.topk / loads.sum()).clamp(1e-9, 1 - 1e-6)
    return -torch.log1p(-share)
