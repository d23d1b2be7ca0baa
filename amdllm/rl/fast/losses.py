"""What the tuned path reads from verl's policy loss and its batches, and writes into them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.workers.utils.losses import ppo_loss

UNSCORED = torch.nan  # In place of old log-probabilities that the update's own forward pass will give.


def config_of(loss_function: Callable | None) -> Any:
    """The actor's config, if this is verl's policy loss."""
    if isinstance(loss_function, partial) and loss_function.func is ppo_loss:
        return loss_function.keywords["config"]
    return None


def rows_without_advantage(batch: TensorDict) -> set[int]:
    pairs = zip(batch["advantages"].unbind(), batch["response_mask"].unbind(), strict=True)
    return {row for row, (advantages, mask) in enumerate(pairs) if not (advantages * mask).any()}


def fill_old_log_probs(micro_batch: TensorDict, log_probs: Tensor) -> None:
    """Fill the `UNSCORED` old log-probabilities from the update's `log_probs`, which has one per response token."""
    old = micro_batch["old_log_probs"].values()
    old.copy_(torch.where(old.isnan(), log_probs.detach(), old))
