"""See or replace the experts that a transformers model's routers choose.

Families score and weight their experts in many ways, but each chooses them by one `topk` over all experts. Acting on
that call leaves the rest of a router's code, and so its gradients, as they are.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amdllm.models.size import ModelSize
from amdllm.patches.registry import replaced

# From a layer's number, its scores [..., experts] and the router's choice [tokens, top-k], to the choice to use.
Choose = Callable[[int, Tensor, Tensor], Tensor]


def expert_blocks(model: nn.Module) -> dict[int, nn.Module]:
    """The modules that route tokens to experts, by the number of their layer."""
    return {
        int(number[1]): module
        for name, module in model.named_modules()
        if {"experts", "router"} & dict(module.named_children()).keys()
        if (number := re.search(r"layers\.(\d+)", name))
    }


@contextmanager
def choosing_experts(model: nn.Module, size: ModelSize, choose: Choose) -> Iterator[None]:
    """Pass each routing decision through `choose`. Under checkpointing, the block must span the backward pass."""

    def forward(plain: Callable[..., Any], layer: int, *args: Any, **kwargs: Any) -> Any:
        with _AtTopK(size, partial(choose, layer)):
            return plain(*args, **kwargs)

    with ExitStack() as stack:
        for layer, block in expert_blocks(model).items():
            stack.enter_context(replaced(block, "forward", partial(forward, block.forward, layer)))
        yield


class _AtTopK(TorchFunctionMode):
    def __init__(self, size: ModelSize, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._widths, self._choose = (size.experts, size.topk), choose

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or (args[0].shape[-1], result.indices.shape[-1]) != self._widths:
            return result
        scores, own = args[0], result.indices.flatten(0, -2)
        if (chosen := self._choose(scores, own)) is own:
            return result
        chosen = chosen.view_as(result.indices)
        return type(result)((scores.gather(-1, chosen), chosen))
