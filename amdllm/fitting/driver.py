"""Ray's driver for one attempt. It imports no torch, which a head node may lack."""

import sys
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any

from amdllm.attempts.child import ChildAttempt, in_a_child
from amdllm.attempts.relay import explain, on_node, open_mailbox, relay, require_all_alive
from amdllm.cluster.connection import cluster_address, embedded, joined
from amdllm.cluster.sharing import require_shared_folder
from amdllm.cluster.survey import distinct_names
from amdllm.fitting.orders import Orders
from amdllm.runs.events import Event, Stage
from amdllm.runs.faults import Fault
from amdllm.runs.fitting import FittingRun

ASK_EVERY_S = 1


def begin_attempt(run: FittingRun, is_restart: bool) -> AbstractContextManager[ChildAttempt]:
    return in_a_child(fit, Orders.of(run))


class Controller:
    """Ray Train's actors descend from this one, and so inherit its environment before they import anything."""

    def fit(self, orders: Orders, mailbox: Any) -> None:
        from amdllm.fitting.group import fit_on_workers

        fit_on_workers(orders, mailbox)


def fit(orders: Orders, command: Connection) -> Generator[Event, None, None]:
    address = cluster_address(orders.config)
    with joined(address, orders.config) if address else embedded(orders.config, orders.ray_start_env):
        import ray

        try:
            nodes = _wait_for_room(orders)
            if address:
                require_shared_folder(orders.folder, distinct_names(nodes), "run.dir")
            yield Stage("starting the workers")
            yield from _events(orders, nodes[0]["NodeID"], command)
        except ray.exceptions.RayError as failure:
            print(failure, file=sys.stderr, flush=True)
            raise explain(failure) from None


def _events(orders: Orders, ray_id: str, command: Connection) -> Iterator[Event]:
    import ray

    mailbox = open_mailbox()
    controller = ray.remote(Controller).options(**on_node(ray_id), runtime_env={"env_vars": orders.env}).remote()
    try:
        for event in relay(controller.fit.remote(orders, mailbox), mailbox, command):
            if isinstance(event, Exception):  # A worker's own words, which Ray Train would bury in its own.
                time.sleep(ASK_EVERY_S)
                require_all_alive()
                raise event
            if event is None:  # Ray Train takes seconds to end its workers, which a roll call would take for deaths.
                return
            yield event
    finally:
        ray.kill(controller)


def _wait_for_room(orders: Orders) -> list[dict[str, Any]]:
    """The nodes on which workers may land. Ray takes a moment to free what an earlier attempt held."""
    import ray

    resource, patience_s = "CPU" if orders.on_cpu else "GPU", orders.config.recovery.nodes_s
    deadline = time.monotonic() + patience_s
    while (free := ray.available_resources().get(resource, 0)) < orders.workers:
        if time.monotonic() > deadline:
            cause = (
                f"The run needs {orders.workers} of Ray's {resource}s, and after {patience_s:g} s {free:g} are free."
            )
            raise Fault(cause, remedy="bring the lost node back or add another, and give the same command again")
        time.sleep(ASK_EVERY_S)
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
