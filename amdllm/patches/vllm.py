"""Patches of vLLM: its engine in training, and its kernels in the tuner."""

import inspect
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from amdllm.patches.ports import LOOPBACK
from amdllm.patches.registry import declare, when_imported

# What verl 0.9 expects of vLLM, and does not get from every version

PAUSE = declare(
    "vllm.v1.engine.async_llm:AsyncLLM.pause_generation",
    "verl passes `wait_for_inflight_requests`, which vLLM 0.32 no longer takes.",
)
WEIGHTS_MAPPER = declare(
    "vllm.model_executor.models.utils:WeightsMapper",
    "verl loads a LoRA adapter through `get_unstacked_mapper`, which vLLM 0.32 calls `get_rename_mapper`.",
)
CHECK_TIED_WEIGHTS = declare(
    "vllm.model_executor.models.utils:AutoWeightsLoader._check_skipped_aliases",
    "vLLM refuses a tied head that comes without its embeddings, and verl loads the two from different buckets.",
    since="0.32",
)
PIXEL_NORM = declare(
    "vllm.model_executor.layers.fusion.mm_input_norm:FusedMMInputNorm.__init__",
    "vLLM 0.32 normalises an image's pixels with two buffers. verl starts it with dummy weights, which overwrite them, "
    "and no weight sync restores them, so the rollout would see every image as blank.",
    since="0.32",
)
WAKE_UP = declare(
    "vllm.v1.worker.gpu_worker:Worker.wake_up",
    "Qwen3-VL adds its buffers of image features to every token, and expects zeros in them. Sleep discards them, and "
    "vLLM 0.27 leaves it to the driver to clear new memory, which older amdgpu drivers do not.",
)


def adapt_to_verl_on_import() -> None:
    when_imported(PAUSE.module, _accept_verls_pause)
    when_imported(WEIGHTS_MAPPER.module, _keep_unstacked_mapper)
    when_imported(CHECK_TIED_WEIGHTS.module, _accept_a_tied_head_alone)
    when_imported(PIXEL_NORM.module, _keep_pixel_norm_from_dummy_weights)
    when_imported(WAKE_UP.module, _clear_image_features_on_waking)


def _accept_verls_pause(_module: Any) -> None:
    pause = PAUSE.get()

    async def pause_generation(engine: Any, *, wait_for_inflight_requests: bool = False, **options: Any) -> None:
        await pause(engine, **options | ({"mode": "wait"} if wait_for_inflight_requests else {}))

    if "wait_for_inflight_requests" not in inspect.signature(pause).parameters:
        PAUSE.set(pause_generation)


def _keep_unstacked_mapper(_module: Any) -> None:
    mapper = WEIGHTS_MAPPER.get()
    if hasattr(mapper, "get_rename_mapper") and not hasattr(mapper, "get_unstacked_mapper"):
        mapper.get_unstacked_mapper = mapper.get_rename_mapper


def _accept_a_tied_head_alone(module: Any) -> None:
    if hasattr(module.AutoWeightsLoader, CHECK_TIED_WEIGHTS.name):
        CHECK_TIED_WEIGHTS.set(lambda _loader, _loaded: None)


def _keep_pixel_norm_from_dummy_weights(_module: Any) -> None:
    original = PIXEL_NORM.get()

    def initialise(norm: Any, *args: Any, **options: Any) -> None:
        original(norm, *args, **options)
        for name, buffer in list(norm.named_buffers()):
            norm.register_buffer(name, buffer, persistent=False)

    PIXEL_NORM.set(initialise)


def _clear_image_features_on_waking(_module: Any) -> None:
    original = WAKE_UP.get()

    def wake_up(worker: Any, tags: list[str] | None = None) -> None:
        original(worker, tags)
        if tags is None or "weights" in tags:
            for features in getattr(worker.get_model(), "deepstack_input_embeds", None) or ():
                features.zero_()

    WAKE_UP.set(wake_up)


# The engine

STORE_PORT = "AMDLLM_VLLM_STORE_PORT"
STORE_ADDRESS = declare(
    "vllm.v1.worker.worker_base:WorkerBase.distributed_init_method",
    "vLLM picks a free port for its workers' store and binds it much later, when a rank may have taken it.",
    speeds_up=["quick_start"],
)
PROCESS_CONTEXT = declare(
    "vllm.v1.engine.utils:get_mp_context",
    "vLLM spawns its engine's process only once the server is up, and then waits for the same imports again.",
    speeds_up=["quick_start"],
)
EXECUTE_MODEL = declare(
    "vllm.v1.worker.worker_base:WorkerBase.execute_model",
    "vLLM keeps no exact count of its batches' sizes, which the tuner needs.",
    speeds_up=["quick_start", "quick_steps"],
)

# amdllm/rl/fast/vllm_scheduler.py applies these.
ALLOCATE_SLOTS = declare(
    "vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
    "The scheduler asks for KV blocks at every token, and needs to only at block boundaries.",
    speeds_up=["quick_steps"],
)
ADD_REQUEST = declare(
    "vllm.v1.core.sched.scheduler:Scheduler.add_request",
    "A request that wants only its final output is marked for buffering.",
    speeds_up=["quick_steps"],
)
UPDATE_FROM_OUTPUT = declare(
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    "The scheduler sends the server an output for every token, and verl reads only the last.",
    speeds_up=["quick_steps"],
)


def reserve_store_port() -> socket.socket:
    """Reserve a port for the store of the engine that this process starts, for as long as the socket stays open.

    The kernel gives a bound port to nobody who asks for a free one, but lets the store listen on it by its number.
    """
    STORE_ADDRESS.require()
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((LOOPBACK, 0))
    os.environ[STORE_PORT] = str(reserved.getsockname()[1])
    return reserved


class UsingReservedPort:
    """Has a vLLM worker open its TCP store on the port that its server has reserved."""

    @property
    def distributed_init_method(self) -> str:
        port, chosen = os.environ.get(STORE_PORT), vars(self)[STORE_ADDRESS.name]
        return f"tcp://{LOOPBACK}:{port}" if port and chosen.startswith("tcp://") else chosen

    @distributed_init_method.setter
    def distributed_init_method(self, chosen: str) -> None:
        vars(self)[STORE_ADDRESS.name] = chosen


def count_batches(worker: Any) -> Counter[int]:
    """A counter of the batches that a worker runs from now on, by their number of tokens."""
    execute, counts = EXECUTE_MODEL.get(worker), Counter[int]()

    def execute_model(scheduled: Any) -> Any:
        counts[scheduled.total_num_scheduled_tokens] += 1
        return execute(scheduled)

    EXECUTE_MODEL.set(execute_model, worker)
    return counts


@contextmanager
def engine_in_standby(standby: Any) -> Iterator[None]:
    """Have an engine that starts inside this block run in `standby`, a process that has already imported vLLM."""
    get_context, is_taken = PROCESS_CONTEXT.get(), False

    def make_process(**arguments: Any) -> Any:
        nonlocal is_taken
        context = get_context()  # This also sets the last of the engine's environment variables.
        if is_taken or not standby.is_usable():
            return context.Process(**arguments)
        is_taken = True
        return standby.assign(**arguments)

    try:
        with PROCESS_CONTEXT.replaced(lambda: SimpleNamespace(Process=make_process)):
            yield
    finally:
        if not is_taken:
            standby.dismiss()


# The tuner

ALIGN_BLOCKS = declare(
    "vllm.model_executor.layers.fused_moe.fused_moe:moe_align_block_size",
    "Under expert parallelism, `fused_experts_impl` skips the blocks of other ranks' experts. The engine runs them.",
)
DISPATCH_MODE = declare(
    "torch.utils._python_dispatch:TorchDispatchMode", "vLLM's native kernels cannot run on the tuner's meta tensors."
)
# vllm_experts.py uses this.
UNQUANTIZED_METHOD = declare(
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod",
    "The tuner must time the layout of weights that the engine has, and only this class knows it.",
)
AITER_OPS = declare(
    "vllm._aiter_ops:rocm_aiter_ops", "Only this object tells whether vLLM uses aiter, and calls it as vLLM does."
)
HAS_AITER = declare(
    "vllm._aiter_ops:is_aiter_found_and_supported", "The tuner times AITER's MoE where vLLM can run it."
)


@contextmanager
def moe_kernel_as_in_engine(config: Mapping[str, Any]) -> Iterator[None]:
    """Have `fused_experts_impl` run with this Triton config, over the same blocks as vLLM's engine would."""
    from vllm.model_executor.layers import fused_moe

    align = ALIGN_BLOCKS.get()

    def align_all(*args: Any, ignore_invalid_experts: bool) -> Any:
        return align(*args)

    override = fused_moe.override_config(dict(config))
    override.__enter__()
    try:
        with ALIGN_BLOCKS.replaced(align_all):
            yield
    finally:  # Not a `with`: given an exception, vLLM's context manager leaves the override in place.
        override.__exit__(None, None, None)


def skipping_native_kernels() -> AbstractContextManager:
    """Skip vLLM's C++ and CUDA kernels. They write into their callers' tensors, so later shapes are unchanged."""
    dispatch_mode: Any = DISPATCH_MODE.get()

    class SkippingNativeKernels(dispatch_mode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return None if operation.namespace in ("_C", "_moe_C", "_rocm_C") else operation(*args, **kwargs or {})

    return SkippingNativeKernels()


def uses_aiter_gemms() -> bool:
    return AITER_OPS.get().is_tgemm_enabled()
