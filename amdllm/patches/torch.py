"""Patches of PyTorch. ports.py guards its stores."""

from collections.abc import Callable
from typing import Any

from amdllm.patches.registry import declare

NESTED_TENSOR = "torch.nested._internal.nested_tensor:NestedTensor"
UNBIND = declare(
    f"{NESTED_TENSOR}.unbind",
    "A jagged tensor checks each row's length in Python whenever it is split, as every column is for each micro-batch.",
    speeds_up=["quick_steps"],
)
RAGGED_DIMENSION = declare(
    f"{NESTED_TENSOR}._ragged_idx", "It says which dimension is jagged, and verl changes it.", speeds_up=["quick_steps"]
)


def around_unbinding(around: Callable[..., Any]) -> None:
    """`around` takes the original method, and then its arguments."""
    original = UNBIND.get()
    UNBIND.set(lambda *args, **options: around(original, *args, **options))


def ragged_dimension(nested: Any) -> int:
    return RAGGED_DIMENSION.get(nested)
