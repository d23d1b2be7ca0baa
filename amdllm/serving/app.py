"""The Ray Serve application of a plan, for the length of a block."""

import logging
import secrets
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.util.queue import Queue

from amdllm.cluster.pinning import pinned_to
from amdllm.planning.scaling import Scaling
from amdllm.planning.serving import ServingPlan
from amdllm.problems import Refusal, RunFailure
from amdllm.serving.demand import LIFE_S, WEIGHT
from amdllm.serving.engines import engine_command
from amdllm.serving.internals import without_grpc
from amdllm.serving.replica import Replica
from amdllm.serving.reports import Report

DEPLOYMENT = "engine"
HEALTH_CHECK_S = 2.0


@dataclass(frozen=True)
class App:
    name: str
    handle: Any
    deliver_reports: Callable[[], None]

    def replicas(self) -> Counter[str]:
        """By their state, such as running, starting or stopping."""
        if not (status := serve.status().applications.get(self.name)):
            raise RunFailure(f"The Serve application {self.name} was deleted.")
        if status.status == "DEPLOY_FAILED":
            causes = [deployment.message for deployment in status.deployments.values()]
            raise RunFailure(f"Ray Serve could not start a replica: {' '.join(causes) or status.message}")
        states = status.deployments[DEPLOYMENT].replica_states if status.deployments else {}
        return Counter({state.lower(): count for state, count in states.items()})


@contextmanager
def deployed(plan: ServingPlan, hear: Callable[[Report], None]) -> Iterator[App]:
    """With no proxy of Serve's, as the gateway takes its place."""
    name = f"amdllm-{secrets.token_hex(4)}"
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    here = pinned_to(ray.get_runtime_context().get_node_id())
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    starts_serve = not _is_serve_running()

    def deliver_reports() -> None:
        for report in queue.get_nowait_batch(queue.qsize()):
            hear(report)

    try:
        serve.start(proxy_location="Disabled")
        replica = _deployment(plan).bind(engine_command(plan.engine), plan.env, queue)
        [handle] = serve.run_many([serve.RunTarget(replica, name, None)], wait_for_applications_running=False)
        yield App(name, without_grpc(handle), deliver_reports)
    finally:
        with suppress(ray.exceptions.RayError, serve.exceptions.RayServeException, TimeoutError):
            serve.delete(name)
            if starts_serve and not serve.status().applications:
                serve.shutdown()
            with suppress(Refusal, RunFailure):  # For the engines' last lines. The outcome is already decided.
                deliver_reports()


def _is_serve_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


def _deployment(plan: ServingPlan) -> Any:
    options = {"num_cpus": 0, "num_gpus": plan.engine.held_gpus, "runtime_env": {"env_vars": plan.env}}
    if not plan.site.embedded:  # Those that were checked, and that have the tuned files.
        options["label_selector"] = {"ray.io/node-id": f"in({','.join(str(n.ray_id) for n in plan.site.nodes)})"}
    return serve.deployment(
        name=DEPLOYMENT,
        ray_actor_options=options,
        max_replicas_per_node=None if plan.site.embedded else plan.scaling.on_a_node,
        max_ongoing_requests=WEIGHT * (plan.scaling.most + 2),  # The pool limits the real ones.
        graceful_shutdown_timeout_s=plan.config.serve.drain_s,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=HEALTH_CHECK_S,
        logging_config={"enable_access_log": False},
        **replica_counts(plan.scaling),
    )(Replica)


def replica_counts(scaling: Scaling) -> dict[str, Any]:
    if scaling.least == scaling.most:
        return {"num_replicas": scaling.most}
    window_s = min(max(scaling.up_s, 1.0), 4 * LIFE_S)
    with warnings.catch_warnings(action="ignore"):  # metrics_interval_s is deprecated, and nothing else is read yet.
        config = serve.config.AutoscalingConfig(
            min_replicas=scaling.least,
            initial_replicas=max(scaling.least, 1),  # So that a model that cannot start says so now.
            max_replicas=scaling.most,
            target_ongoing_requests=WEIGHT,
            upscale_delay_s=scaling.up_s,
            downscale_delay_s=scaling.down_s,
            look_back_period_s=window_s,
            metrics_interval_s=window_s / 4,
        )
    return {"autoscaling_config": config}
