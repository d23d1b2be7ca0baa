"""Patches of TransferQueue, which holds verl's samples. ports.py guards its sockets."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from amdllm.patches.registry import declare

LOAD_CHECKPOINT = declare(
    "transfer_queue:load_checkpoint",
    "A run that resumes with changed settings must not train on responses queued under the old ones.",
)
PSUTIL = declare(
    "transfer_queue.utils.common:psutil",
    "TransferQueue counts the physical cores for each row that it moves, by reading one file per logical core.",
    speeds_up=["quick_steps"],
)
METADATA_COPY = declare(
    "transfer_queue.metadata:copy",
    "TransferQueue deep-copies every sample's shapes and tags several times for each read and write.",
    speeds_up=["quick_steps"],
)
SERIALIZE = declare(
    "transfer_queue.utils.zmq_utils:ZMQMessage.serialize",
    "TransferQueue encodes and sends each sample's tensor in each column on its own.",
    speeds_up=["quick_steps"],
)


def skipping_saved_queue() -> AbstractContextManager[None]:
    return LOAD_CHECKPOINT.replaced(lambda *_, **__: None)


def cache_core_count() -> None:
    PSUTIL.set(SimpleNamespace(cpu_count=cache(PSUTIL.get().cpu_count)))


def copy_metadata_with(deepcopy: Callable[[Any], Any]) -> None:
    METADATA_COPY.set(SimpleNamespace(deepcopy=deepcopy))


def around_sending(change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Send the result of `change` in place of the columns that go to a storage unit or come from one."""
    serialize = SERIALIZE.get()

    def serialize_changed(message: Any) -> list[Any]:
        if message.request_type.name in ("PUT_DATA", "GET_DATA_RESPONSE"):
            message = replace(message, body=message.body | {"data": change(message.body["data"])})
        return serialize(message)

    SERIALIZE.set(serialize_changed)


def storage_units() -> list[Any]:
    """The actors that store the samples. TransferQueue keeps their handles private, but names them."""
    import ray

    return [ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith("TransferQueueStorageUnit")]
