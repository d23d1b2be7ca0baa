"""Move a batch's columns through the queue and split them into rows, with little Python for each sample.

A step reads and writes many columns of every sample, mostly in the controller, while all GPUs wait.
"""

import math
import pickle
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from amdllm.patches.torch import around_unbinding, ragged_dimension
from amdllm.patches.transfer_queue import around_sending, cache_core_count, copy_metadata_with

MIN_ROWS = 8
MAX_MEAN_ROW_BYTES = 2**16  # For longer rows, a copy costs more than sending each on its own.


def speed_up_columns(_actor: Any = None) -> None:
    """Patch this process's queue client and jagged tensors. An unpatched process can still read what it sends."""
    cache_core_count()
    copy_metadata_with(quick_deepcopy)
    around_sending(with_joined_rows)
    around_unbinding(unbind)


def quick_deepcopy(value: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except (pickle.PicklingError, AttributeError, TypeError):  # A custom trainer may attach a lambda to a batch.
        return deepcopy(value)


def with_joined_rows(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: JoinedRows(rows) if _may_join(rows) else rows for name, rows in columns.items()}


class JoinedRows:
    """Tensors that are pickled as one buffer, and unpickled as a list."""

    def __init__(self, rows: Sequence[Tensor]) -> None:
        self._rows = rows

    def __reduce__(self) -> tuple:
        joined = torch.cat([row if row.dim() == 1 else row.reshape(-1) for row in self._rows])
        buffer = bytearray(joined.view(torch.uint8).numpy().data)
        return _split_rows, (buffer, joined.dtype, [tuple(row.shape) for row in self._rows])


def _may_join(rows: Any) -> bool:
    if not (isinstance(rows, list) and len(rows) >= MIN_ROWS and all(type(row) is Tensor for row in rows)):
        return False
    is_plain = (row.is_cpu and row.layout == torch.strided and not row.requires_grad for row in rows)
    is_alike = len({row.dtype for row in rows}) == 1 and all(is_plain)
    return is_alike and 0 < sum(row.nbytes for row in rows) <= MAX_MEAN_ROW_BYTES * len(rows)


def _split_rows(buffer: bytearray, dtype: torch.dtype, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Give each row its own storage. A view would take the whole joined tensor into the queue's checkpoint."""
    rows, offset = [], 0
    for shape in shapes:
        count = math.prod(shape)
        if count:
            row = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
        else:  # frombuffer refuses a count of 0.
            row = torch.empty(0, dtype=dtype)
        rows.append(row if len(shape) == 1 else row.view(shape))
        offset += count * dtype.itemsize
    return rows


def unbind(original: Callable[..., Any], nested: Any, dim: int = 0) -> Sequence[Tensor]:
    if dim or nested.requires_grad or nested.lengths() is not None or torch.compiler.is_compiling():
        return original(nested, dim)
    return nested.values().split(nested.offsets().diff().tolist(), ragged_dimension(nested) - 1)
