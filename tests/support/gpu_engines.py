"""vLLM's options in the GPU tests. AMDLLM_TEST_ENGINE adds any that this machine needs, as NAME=VALUE."""

import os

ROLLOUT = "actor_rollout_ref.rollout"
SMALL_SHARE = "gpu_memory_utilization=0.05"
# Each further worker would only import torch again, and a tiny model's weights need only a small bucket.
LEAN = [
    f"{ROLLOUT}.agent.num_workers=1",
    "reward.num_workers=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=64",
]


def engine_options():
    """Tiny models need only a small KV cache, and so several tests can run side by side."""
    return ["kv_cache_memory_bytes=500000000", *os.environ.get("AMDLLM_TEST_ENGINE", "").split()]


def engine_overrides(section=ROLLOUT, options=None):
    return [
        f"{section}.{SMALL_SHARE}",
        *(f"+{section}.engine_kwargs.vllm.{each}" for each in options or engine_options()),
    ]


def serve_overrides(options=None):
    return [f"serve.engine.{option}" for option in (SMALL_SHARE, *(options or engine_options()))]
