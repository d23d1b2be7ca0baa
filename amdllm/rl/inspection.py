"""Read back each worker's environment and settings, and which parts of the tuned path it chose."""

import os
import socket
from typing import Any

import ray
import verl

from amdllm.core.hardware.gpus import MASKS

SERVER_SETTINGS = ("engine_kwargs", "cudagraph_capture_sizes", "free_cache_engine", "enable_sleep_mode")


def inspect_workers(trainer: Any, env_names: list[str]) -> list[dict[str, Any]]:
    names = [*env_names, *MASKS]
    kinds = [
        (trainer.actor_rollout_wg.workers, _describe_trainer),
        (trainer.llm_server_manager.server_handles, _describe_server),
        (trainer.reward_loop_manager.reward_loop_workers, _describe_scorer),
    ]
    return ray.get([actor.__ray_call__.remote(describe, names) for actors, describe in kinds for actor in actors])


def engines_of(worker: Any) -> dict[str, Any]:
    """A rank's training engines, by role. verl runs all the roles of a rank in one actor."""
    holders: dict[str, Any] = {}
    for name, member in worker.worker_dict.items():
        holders |= {"critic": member} if name == "critic" else {"policy": member.actor, "reference": member.ref}
    return {role: holder.engine for role, holder in holders.items() if holder is not None}


def _describe(role: str, env_names: list[str]) -> dict[str, Any]:
    env = {name: os.environ[name] for name in env_names if name in os.environ}
    return {"role": role, "host": socket.gethostname(), "pid": os.getpid(), "verl": verl.__version__, "env": env}


def _describe_trainer(worker: Any, env_names: list[str]) -> dict[str, Any]:
    engines = {
        role: {
            "path": getattr(engine, "path", None),
            "notices": getattr(engine, "notices", []),
            "seconds": getattr(engine, "seconds", {}),
        }
        for role, engine in engines_of(worker).items()
    }
    return _describe("trainer", env_names) | {"rank": int(os.environ["RANK"]), "engines": engines}


def _describe_server(server: Any, env_names: list[str]) -> dict[str, Any]:
    settings = {name: getattr(server.config, name) for name in SERVER_SETTINGS}
    settings["max_position_embeddings"] = getattr(server.model_config.hf_config, "max_position_embeddings", None)
    if vllm := getattr(getattr(server, "engine", None), "vllm_config", None):
        settings["vllm"] = {
            "disable_custom_all_reduce": vllm.parallel_config.disable_custom_all_reduce,
            "max_model_len": vllm.model_config.max_model_len,
            "cudagraph_capture_sizes": vllm.compilation_config.cudagraph_capture_sizes,
        }
    if decoding := getattr(server, "decoding_path", None):
        settings["decoding"] = decoding
    return _describe("rollout", env_names) | settings


def _describe_scorer(_: Any, env_names: list[str]) -> dict[str, Any]:
    return _describe("reward", env_names)
