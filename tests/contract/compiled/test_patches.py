"""The patches whose modules need vLLM, against its official wheel."""

import asyncio
import importlib
import socket
from importlib import metadata
from unittest import mock

import pytest
import torch.distributed as dist

from amdllm.core.config.workarounds import version_is_in
from amdllm.patches.registry import declared
from amdllm.patches.vllm import STORE_PORT, adapt_to_verl_on_import, reserve_store_port


@pytest.mark.parametrize("patch", [patch for patch in declared() if "vllm" in patch.module], ids=lambda p: p.target)
def test_every_target_exists_in_a_tested_version(patch):
    if patch.since and not version_is_in(metadata.version(patch.package), f">={patch.since}"):
        pytest.skip("it is not used on this version")
    patch.require()
    assert version_is_in(metadata.version(patch.package), patch.tested_versions)


def test_the_server_names_a_worker_extension_that_can_be_imported():
    from amdllm.rl.fast.vllm_server import Server

    module, _, name = object.__new__(Server)._get_worker_extension_cls().rpartition(".")
    assert getattr(importlib.import_module(module), name) is Server.worker_extension


def test_verl_can_abort_every_request():
    from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
    from vllm.v1.engine.async_llm import AsyncLLM

    adapt_to_verl_on_import()
    engine = mock.AsyncMock(output_processor=mock.Mock(request_states={"one": None}))
    engine.pause_generation = AsyncLLM.pause_generation.__get__(engine)
    server = mock.Mock(node_rank=0, _admitting=0, engine=engine)
    assert asyncio.run(vLLMHttpServer.abort_all_requests(server))["request_ids"] == ["one"]
    engine.engine_core.pause_scheduler_async.assert_awaited_once_with(mode="abort", clear_cache=True)


def test_a_worker_opens_its_store_on_the_reserved_port_though_vllms_own_is_taken(monkeypatch):
    from vllm.config import DeviceConfig, ParallelConfig, VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase

    from amdllm.rl.fast.vllm_server import Server

    monkeypatch.setenv(STORE_PORT, "")
    config = VllmConfig(device_config=DeviceConfig("cpu"), parallel_config=ParallelConfig(worker_cls="none"))
    worker = object.__new__(type("Worker", (WorkerBase, Server.worker_extension), {}))
    with socket.create_server(("127.0.0.1", 0)) as taken, reserve_store_port() as reserved:
        worker.__init__(config, 0, 0, f"tcp://127.0.0.1:{taken.getsockname()[1]}")
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(reserved.getsockname())
        store, *_ = next(dist.rendezvous(worker.distributed_init_method, rank=0, world_size=1))
        assert store.port == reserved.getsockname()[1]
