"""Have a transformers model return what training needs of some of its positions, in place of all its logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from amdllm.kernels.head import Passes, fused_head
from amdllm.patches.transformers import MODEL_FORWARD

# From the hidden states and the head's weight. It travels as a function, because FSDP casts every tensor among the
# arguments of a forward pass to the compute type, temperatures included.
Score = Callable[[Tensor, Tensor], Any]


@dataclass(frozen=True)
class Targets:
    """The positions that predict a token, counted over the whole batch, with that token and its temperature."""

    positions: Tensor | slice
    labels: Tensor
    temperature: Tensor


def score_with(passes: Passes, targets: Targets, logit_scale: float, cap: float) -> Score:
    """The `score` with which a model returns the targets' log-probabilities and entropies."""
    scale = logit_scale / targets.temperature.clamp(min=1e-8)
    return lambda hidden, weight: fused_head(
        hidden.flatten(0, 1)[targets.positions], weight, targets.labels, scale, passes, cap
    )


def transformers_model(wrapped: nn.Module) -> Any:
    """The model inside any FSDP and PEFT wrappers."""
    return next(module for module in wrapped.modules() if isinstance(module, PreTrainedModel))


def as_autocast(tensor: Tensor) -> Tensor:
    """Cast the tensor to autocast's dtype, if autocast is on."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor


def fuse_head(wrapped: nn.Module) -> bool:
    """Let the model return the result of `score` when it is called with one. False if its head is not plain."""
    model = transformers_model(wrapped)
    outer = model.get_output_embeddings() or getattr(model, "score", None)
    head: Any = getattr(outer, "module", outer)  # FSDP1 may have wrapped it.
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward or head.bias is not None:
        return False
    head.forward = partial(_head_forward, head)
    MODEL_FORWARD.set(partial(_model_forward, model.base_model, outer, model.forward), model)
    return True


def _model_forward(
    body: nn.Module, head: nn.Module, plain_forward: Callable, *args: Any, score: Score | None = None, **inputs: Any
) -> Any:
    if score is None:
        return plain_forward(*args, **inputs)
    inputs.pop("labels", None)  # PEFT passes it, as None.
    return head(body(*args, **inputs).last_hidden_state, score=score)


def _head_forward(head: nn.Linear, hidden: Tensor, score: Score | None = None) -> Any:
    """Score inside the head's own forward, which is the only time that FSDP holds its whole weight."""
    if score is None:
        return nn.Linear.forward(head, hidden)
    return score(hidden, as_autocast(head.weight))
