"""Ray's driver for one attempt at training. It imports no verl: the trainer runs in an actor beside the first rank."""

import signal
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

from omegaconf import OmegaConf

from amdllm.cluster.actors import first_death, stacks_of_actors
from amdllm.cluster.connection import cluster_address, embedded, joined
from amdllm.cluster.delivery import delivered
from amdllm.cluster.pinning import pinned_to
from amdllm.cluster.processes import end_with_parent
from amdllm.planning.delivery import Delivery
from amdllm.planning.plan import Plan
from amdllm.problems import Refusal, RunFailure
from amdllm.runs.events import Event, Metrics, Stage
from amdllm.runs.faults import Fault
from amdllm.training.actors import Controller, Mailbox
from amdllm.training.nodes import require_shared, wait_for_room
from amdllm.training.orders import Orders
from amdllm.tuned.logs import read_logs
from amdllm.tuned.proof import prove

POLL_S, ROLL_CALL_S, VERDICT_S = 0.25, 2.0, 60


class Request(Enum):
    SAVE_AND_STOP = auto()
    STACKS = auto()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    end_with_parent()
    command = Connection(int(sys.argv[1]))
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        try:
            with closing(train(command.recv(), command)) as events:
                for event in events:
                    command.send(event)
            command.send(None)
        except (Refusal, RunFailure, Fault) as ending:
            command.send(ending)


def train(orders: Orders, command: Connection) -> Generator[Event, None, None]:
    plan, address = orders.plan, cluster_address(orders.plan.config)
    with joined(address, plan.config) if address else embedded(plan.config, plan.ray_start_env):
        import ray

        if address and orders.is_restart:
            yield Stage("waiting for the nodes")
            orders = replace(orders, plan=replace(plan, site=wait_for_room(plan)))
        try:
            if address:
                require_shared(plan)
            yield Stage("starting verl")
            yield from _events_with_proof(orders, plan.delivery, command) if plan.delivery else _events(orders, command)
        except ray.exceptions.RayError as failure:
            print(failure, file=sys.stderr, flush=True)
            raise _explain(failure) from None
        if timeline := plan.config.ray_kwargs.get("timeline_json_file"):
            ray.timeline(filename=timeline)


def _events_with_proof(orders: Orders, delivery: Delivery, command: Connection) -> Iterator[Event]:
    """By its first metrics the rollout has generated, and its choice of file has reached the log."""
    earlier_bytes, is_due = orders.log.stat().st_size, True
    with delivered(delivery, orders.plan.site), closing(_events(orders, command)) as events:
        for event in events:
            if is_due and isinstance(event, Metrics):
                is_due = False
                sys.stdout.flush()
                yield prove(read_logs([orders.log], skip_bytes=earlier_bytes), delivery.source.path)
            yield event


def _events(orders: Orders, command: Connection) -> Generator[Event, None, None]:
    import ray

    plan, here = orders.plan, ray.get_runtime_context().get_node_id()
    mailbox = ray.remote(Mailbox).options(**_on_node(here)).remote()
    controller = ray.remote(Controller).options(**_controller_options(plan, here)).remote()
    done = controller.train.remote(orders.config, plan.models, list(plan.env), mailbox)
    is_done, called_at = False, time.monotonic()
    try:
        while not is_done:
            is_done = bool(ray.wait([done], timeout=POLL_S)[0])
            yield from ray.get(mailbox.collect.remote())
            _serve(command, mailbox)
            if not is_done and time.monotonic() - called_at > ROLL_CALL_S:
                called_at = time.monotonic()
                _require_all_alive(here)
        ray.get(done)
    except ray.exceptions.RayError as failure:
        # An actor on a lost node is only "unavailable" until Ray's health checks give the node up.
        for _ in range(VERDICT_S if isinstance(failure, ray.exceptions.ActorUnavailableError) else 1):
            time.sleep(1)
            _require_all_alive(here)
        raise
    finally:
        ray.kill(controller)


def _serve(command: Connection, mailbox: Any) -> None:
    while command.poll():
        if command.recv() is Request.STACKS:
            command.send(stacks_of_actors())
        else:
            mailbox.ask_to_stop.remote()


def _require_all_alive(here: str) -> None:
    """verl would wait for ever for a dead agent worker, and train on without a dead rollout server."""
    import ray

    if not any(node["Alive"] and node["NodeID"] == here for node in ray.nodes()):
        raise Fault("Ray's driver lost its node.", may_pass=True)
    if death := first_death():
        remedy = "if it comes back, look in the log for that process's last words, and in dmesg"
        raise Fault(death, True, remedy, stacks_of_actors())


def _on_node(ray_id: str) -> dict[str, Any]:

    return {"num_cpus": 0, "scheduling_strategy": pinned_to(ray_id)}


def _controller_options(plan: Plan, here: str) -> dict[str, Any]:
    """Every actor of the run descends from the controller, and so inherits its environment."""
    runtime_env: dict[str, Any] = {"env_vars": plan.env_values()}
    profiler = plan.config.global_profiler
    if profiler.tool == "nsys" and profiler.steps:
        runtime_env["nsight"] = OmegaConf.to_container(profiler.global_tool_config.nsys.controller_nsight_options)
    return _on_node(plan.site.nodes[0].ray_id or here) | {"runtime_env": runtime_env}


def _explain(failure: Exception) -> Exception:
    from ray.exceptions import RayActorError, WorkerCrashedError

    cause = failure
    while isinstance(inner := getattr(cause, "cause", None), Exception):  # Each actor on the way wraps it once more.
        cause = inner
    if isinstance(cause, Refusal):
        return Refusal(*cause.problems)
    kind = "" if isinstance(cause, RunFailure) else f"{type(cause).__name__}: "
    is_death = isinstance(cause, RayActorError | WorkerCrashedError) and not getattr(cause, "actor_init_failed", False)
    return Fault(f"{kind}{str(cause).strip()[-1500:]}", may_pass=is_death)
