"""verl's vLLM server, started beside the trainer's models, with a compile cache, and making no text."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica
from vllm.sampling_params import RequestOutputKind

from amdllm.config.tuned_path import is_wanted
from amdllm.planning.cache import cache_root
from amdllm.planning.speed import FINAL_ONLY, KEEP_COMPILED
from amdllm.training.quick.compile_cache import CompileCache
from amdllm.training.quick.hold import LOOK_EVERY_S, begin_hold
from amdllm.training.quick.internals import ChoosingWorkerExtension, PlacedRank
from amdllm.training.quick.vllm_worker import HOLD_VARIABLE, WaitingExtension


class Server(ChoosingWorkerExtension, vLLMHttpServer):
    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        self.compile_cache = _claim_compile_cache() if os.environ.get(KEEP_COMPILED) == "1" else None
        if ranks := [rank.actor for rank in self.workers if isinstance(rank, PlacedRank)]:
            hold = begin_hold()
            os.environ[HOLD_VARIABLE], self.worker_extension = str(hold), WaitingExtension
            # vLLM's start blocks the event loop.
            threading.Thread(target=_end_hold_when_loaded, args=(hold, ranks), daemon=True).start()
        await super().launch_server(*args, **kwargs)
        if self.compile_cache and self.node_rank == 0:  # On a replica's other nodes, the start is still under way.
            self.compile_cache.mark_sound()

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if is_wanted("quick_steps"):
            sampling_params = only_ids(sampling_params, only_final=os.environ.get(FINAL_ONLY) == "1")
        return await super().generate(prompt_ids, sampling_params, *args, **kwargs)


class Replica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(Server)


def only_ids(sampling_params: dict[str, Any], only_final: bool) -> dict[str, Any]:
    """verl reads the ids of a request's last output. vLLM would decode each token, and build an output for each."""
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


def _end_hold_when_loaded(hold: Path, ranks: list[Any]) -> None:
    def has_loaded(rank: Any) -> bool:
        """A rank answers only between calls, and the one that loads its models also makes this adapter."""
        return any(getattr(role, "rollout", None) is not None for role in rank.worker_dict.values())

    try:
        while not all(ray.get([rank.__ray_call__.remote(has_loaded) for rank in ranks])):
            time.sleep(LOOK_EVERY_S)
    finally:
        hold.unlink(missing_ok=True)
