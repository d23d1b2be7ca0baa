"""Routing replay: the trainer sends each token to the experts that the rollout chose for it.

verl stores those as `routed_experts`, [tokens, layers, top-k] for each sample. The router still computes their weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from amdllm.models.routing import choosing_experts, expert_blocks
from amdllm.models.size import ModelSize

ROUTES = "routed_experts"


class RouterReplay:
    def __init__(self, model: nn.Module, size: ModelSize) -> None:
        self._model, self._size = model, size
        self._replayed_layers: set[int] = set()

    @contextmanager
    def applied_to(self, batch: TensorDict) -> Iterator[None]:
        """Replay inside this block, which must call `load` for each micro-batch."""
        if ROUTES not in batch:
            raise RuntimeError("Routing replay is on, but the agent returned no routed_experts with its responses.")
        with choosing_experts(self._model, self._size, self._choose):
            yield
        if not self._replayed_layers or expert_blocks(self._model).keys() - self._replayed_layers:
            raise RuntimeError(f"Routing replay cannot find where a {self._size.family} model chooses its experts.")

    def load(self, routes: Tensor) -> None:
        """Take a micro-batch's routes, in the order of the tokens that the model is about to see."""
        # verl fills in zeros for a token that the rollout never ran, such as the last one. The router decides those.
        self._routes, self._is_recorded = routes, routes.flatten(1).any(1, keepdim=True).bool()

    def _choose(self, layer: int, _scores: Tensor, own: Tensor) -> Tensor:
        self._replayed_layers.add(layer)
        return torch.where(self._is_recorded, self._routes[:, layer].to(own.dtype), own)


def route_hashes(routes: Tensor) -> Tensor:
    """A number for each token, which is the same for two tokens if they have the same set of experts in every layer."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, routes.shape[1:], generator=generator).to(routes.device)
    return (routes.sort(-1).values * factors).sum((1, 2))
