"""vLLM's `kv_cache_memory_bytes`, which sizes its KV cache whatever `gpu_memory_utilization` says."""

import re

from amdllm.planning.draft import ROLLOUT, Draft

OPTIONS = f"{ROLLOUT}.engine_kwargs.vllm"
CACHE = f"{OPTIONS}.kv_cache_memory_bytes"
# vLLM's small letters are powers of 1,000, and only they may follow a fraction.
SIZE = re.compile(r"(\d+(?=[KMGT]?$)|\d+(?:\.\d+)?(?=[kmgt]$))(.?)")
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def read_fixed_cache(draft: Draft) -> None:
    """Leaves it in bytes, for the estimate."""
    if (written := draft[CACHE]) is None:
        return
    if size := SIZE.fullmatch(str(written)):
        draft.replace(CACHE, int(float(size[1]) * UNITS[size[2]]), f"{written}, in bytes.")
    else:
        message = f"vLLM cannot read '{written}' as a size. It takes whole bytes, or one such as 20G or 1.5g."
        draft.reject(message, CACHE, mend={CACHE: None})
