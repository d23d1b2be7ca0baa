"""verl's vLLM server, with a start that overlaps the trainer's, a compile cache, and no detokenisation."""

import os
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from verl.utils.device import get_visible_devices_keyword
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica
from vllm.sampling_params import RequestOutputKind

from amdllm.core.cache import cache_root
from amdllm.patches.verl_trainer import PlacedRank
from amdllm.patches.verl_workers import SERVER_CLASS, ChoosingWorkerExtension, has_custom_worker_extension
from amdllm.patches.vllm import engine_in_standby, reserve_store_port
from amdllm.rl.config import is_wanted
from amdllm.rl.fast.decoding.settings import WORKER
from amdllm.rl.fast.start import standby
from amdllm.rl.fast.start.barrier import POLL_S, create_barrier
from amdllm.rl.fast.start.compile_cache import CompileCache
from amdllm.rl.fast.vllm_worker import BARRIER_VARIABLE, SharingExtension
from amdllm.rl.planning.speed import FINAL_ONLY, KEEP_COMPILED, NO_BARRIER

NEED_A_SPAWN = {"numa_bind", "mm_tensor_ipc"}  # These options wrap the new process, or hand it a queue.


class Server(ChoosingWorkerExtension, vLLMHttpServer):
    worker_extension = SharingExtension

    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        self.compile_cache = _claim_compile_cache() if os.environ.get(KEEP_COMPILED) == "1" else None
        ranks = [rank.actor for rank in self.workers if isinstance(rank, PlacedRank)]
        if ranks and self.nnodes == 1:  # The ranks open listeners meanwhile. Across nodes, verl reserves the port.
            self.store_port = reserve_store_port()
        if ranks and os.environ.get(NO_BARRIER) != "1":
            barrier = create_barrier()
            os.environ[BARRIER_VARIABLE] = str(barrier)
            # vLLM's start blocks the event loop.
            threading.Thread(target=_lift_barrier_when_loaded, args=(barrier, ranks), daemon=True).start()
        with engine_in_standby(waiting) if (waiting := standby.claim()) else nullcontext():
            await super().launch_server(*args, **kwargs)
        if self.node_rank == 0 and self.engine.vllm_config.parallel_config.worker_cls == WORKER:
            self.decoding_path, *_ = await self.engine.collective_rpc("describe_decoding")
        if self.compile_cache and self.node_rank == 0:  # On a replica's other nodes, the start is still under way.
            self.compile_cache.mark_valid()

    async def sleep(self) -> None:
        """With sleep mode off, also release cached GPU memory, which no estimate can foresee, for the update."""
        await super().sleep()
        if self.node_rank == 0 and not (self.config.free_cache_engine or has_custom_worker_extension(self.config)):
            await self.collective_rpc(SharingExtension.release_cached_memory.__name__)

    async def take_batch_sizes(self) -> dict[int, int]:
        """The batches since the last call, by their tokens. Data-parallel engines pool theirs for the experts."""
        if has_custom_worker_extension(self.config):
            return {}
        first, *_ = await self.engine.collective_rpc(SharingExtension.take_batch_sizes.__name__)
        return {tokens * self.config.data_parallel_size: count for tokens, count in first}

    async def take_draft_counts(self) -> list[int]:
        """The decode steps, draft tokens and accepted tokens since the last call. Only `FasterDecoding` has them."""
        return (await self.engine.collective_rpc("take_draft_counts"))[0]

    async def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().collective_rpc(method, *args, **kwargs)
        except Exception:
            if method != "update_weights_from_ipc":
                raise
            # The rank that sends them waits on a socket, and would never see the exception. A death is noticed.
            print(f"{traceback.format_exc()}vLLM could not take the trainer's weights.", file=sys.stderr, flush=True)
            os._exit(1)

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if is_wanted("quick_steps"):
            sampling_params = only_ids(sampling_params, only_final=os.environ.get(FINAL_ONLY) == "1")
        return await super().generate(prompt_ids, sampling_params, *args, **kwargs)


class FastReplica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = (self.config.engine_kwargs or {}).get("vllm") or {}
        has_one_engine = self.nnodes == 1 and self.config.data_parallel_size == 1
        may_stand_by = is_wanted("quick_start") and has_one_engine and NEED_A_SPAWN.isdisjoint(options)
        SERVER_CLASS.set(SimpleNamespace(options=_options_with_standby) if may_stand_by else ray.remote(Server), self)


def _options_with_standby(*, runtime_env: dict[str, Any], **options: Any) -> Any:
    """An actor class's `options` that also requests a standby, which must know its GPUs before the server is told."""

    def remote(**arguments: Any) -> Any:
        request = {standby.REQUEST: f"{get_visible_devices_keyword()}={arguments['cuda_visible_devices']}"}
        env = runtime_env | {"env_vars": runtime_env["env_vars"] | request}
        return ray.remote(Server).options(runtime_env=env, **options).remote(**arguments)

    return SimpleNamespace(remote=remote)


def only_ids(sampling_params: dict[str, Any], only_final: bool) -> dict[str, Any]:
    """Ask for no text, and if `only_final` for no partial outputs. verl reads only the ids of the last one."""
    kind = RequestOutputKind.FINAL_ONLY if only_final else RequestOutputKind.CUMULATIVE
    return {"output_kind": kind, "detokenize": bool(sampling_params.get("stop"))} | sampling_params


def _claim_compile_cache() -> CompileCache | None:
    try:
        cache = CompileCache.claim(cache_root() / "vllm")
    except OSError as cause:
        print(f"vLLM compiles without a cache: {cause}", file=sys.stderr)
        return None
    os.environ.update(cache.variables())
    # Otherwise they are kept with one model's graphs, and the sampler's kernels are compiled again for the next.
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache.folder / "triton"))
    return cache


def _lift_barrier_when_loaded(barrier: Path, ranks: list[Any]) -> None:
    def has_loaded(rank: Any) -> bool:
        """Whether a rank has its rollout adapter, which it creates in the call that loads its models."""
        return any(getattr(role, "rollout", None) is not None for role in rank.worker_dict.values())

    try:
        while not all(ray.get([rank.__ray_call__.remote(has_loaded) for rank in ranks])):
            time.sleep(POLL_S)
    finally:
        barrier.unlink(missing_ok=True)
