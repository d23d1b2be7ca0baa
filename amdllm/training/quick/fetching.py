"""Have a rank fetch only the columns of a batch that a pass reads.

verl fetches all of them, and then slices and copies each for every micro-batch. A column of Python objects, such as
the prompts' text, costs more than the tensors do, and the GPU waits meanwhile.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from tensordict import TensorDict
from transfer_queue import BatchMeta

from amdllm.training.quick import internals

MEDIA = "multi_modal_inputs"
TRAINERS_OWN = {"rm_scores", "token_level_scores", "token_level_rewards", "rollout_log_probs", "log_probs", "entropy"}


def fetch_sparingly(_rank: Any = None) -> None:
    internals.around_fetching(fetch_what_is_read)
    internals.count_cores_once()


async def fetch_what_is_read(fetch: Callable[[Any], Awaitable[TensorDict]], meta: Any) -> TensorDict:
    if not isinstance(meta, BatchMeta):  # Keys alone, which say nothing of the columns.
        return await fetch(meta)
    tensors = (name for name, kind in meta.field_schema.items() if not kind.get("is_non_tensor"))
    batch = await fetch(meta.select_fields([name for name in tensors if name not in TRAINERS_OWN] + [MEDIA]))
    if MEDIA in batch and not any(batch.get(MEDIA).tolist()):
        del batch[MEDIA]
    return batch
