"""Sort a batch's slots by expert, without the host learning the experts' loads."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# Layers of up to this many experts share their compiled kernels, so a check of a few runs the code that trains.
MIN_PADDED_EXPERTS = 128


@dataclass(frozen=True)
class Routing:
    """The slots in the order of their experts."""

    slots: Tensor  # Each slot's index in the flattened top-k.
    tokens: Tensor
    bounds: Tensor  # Expert e has the rows from bounds[e] to bounds[e + 1]. Empty experts pad them to a power of 2.

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        ordered, slots = chosen.flatten().to(torch.int16).sort(stable=True)  # A radix sort takes a pass for each byte.
        padded = max(1 << (experts - 1).bit_length(), MIN_PADDED_EXPERTS)
        firsts = torch.arange(padded + 1, dtype=torch.int16, device=chosen.device)
        slots = slots.to(torch.int32)
        return cls(slots, slots // chosen.shape[1], torch.searchsorted(ordered, firsts, out_int32=True))
