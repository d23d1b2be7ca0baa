"""amdllm's plugin, which verl imports in every process of a run through VERL_USE_EXTERNAL_MODULES."""

import importlib
import logging
import os

import ray

from amdllm.core.cluster.actors import offer_stacks
from amdllm.core.hardware.gpus import settle_masks_if_planned
from amdllm.patches.ports import LOOPBACK, ONE_NODE, guard_stores, rendezvous_file
from amdllm.patches.verl_workers import allow_batches_of_equal_lengths, ignore_trl_without_value_head_on_import
from amdllm.patches.vllm import adapt_to_verl_on_import
from amdllm.rl.fast.start import standby

on_cpu = os.environ.get("VERL_PLATFORM") == "cpu"
# vLLM's child processes load verl too, but are no Ray workers.
in_ray_worker = ray.is_initialized()
in_training_worker = in_ray_worker and os.environ.get("WG_BACKEND") == "ray"

offer_stacks()
adapt_to_verl_on_import()
ignore_trl_without_value_head_on_import()
guard_stores(importlib.import_module("torch.distributed.rendezvous"))
# For a Llama, verl 0.9.1 would log with every sample that it uses its default way of joining turns.
logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").addFilter(
    lambda record: not str(record.msg).startswith("No model-specific Continuous Token builder")
)
# vLLM 0.32 would warn of each float32 tensor in every weight sync.
logging.getLogger("vllm.model_executor.models.utils").addFilter(
    lambda record: not str(record.msg).startswith("Attempted to load weight %s with dtype")
)

if in_ray_worker:
    settle_masks_if_planned(os.environ)
    standby.start_if_requested()

if in_training_worker and (url := rendezvous_file(os.environ["MASTER_PORT"])):
    os.environ.setdefault("DIST_INIT_METHOD", url)
elif in_training_worker and os.environ.get(ONE_NODE):
    os.environ.setdefault("DIST_INIT_METHOD", f"tcp://{LOOPBACK}:{os.environ['MASTER_PORT']}")

if on_cpu:
    importlib.import_module("amdllm.rl.cpu.platform")

# Engines take seconds to import, and only training workers build one.
if in_training_worker:
    importlib.import_module("amdllm.rl.cpu.engine" if on_cpu else "amdllm.rl.fast.engine")
    allow_batches_of_equal_lengths()
    if on_cpu:
        from verl.utils.distributed import initialize_global_process_group_ray

        # verl would ask for "cpu:gloo,cpu:gloo", which torch refuses. It leaves an existing group alone.
        initialize_global_process_group_ray(backend="gloo")
