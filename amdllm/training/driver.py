"""The command's side of training. It imports no verl: the trainer runs in an actor beside the first rank."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from amdllm.cluster.connection import connected
from amdllm.cluster.delivery import delivered
from amdllm.cluster.sharing import blind_nodes
from amdllm.planning.delivery import Delivery
from amdllm.planning.models import StagedModel
from amdllm.planning.plan import Plan
from amdllm.problems import Refusal, RunFailure, refusal
from amdllm.runs.events import Event, Metrics, Stage
from amdllm.runs.training import TrainingRun
from amdllm.tuned.logs import read_logs
from amdllm.tuned.proof import prove

POLL_S = 0.25


class Controller:
    def train(self, config: DictConfig, models: dict[Path, StagedModel], env_names: list[str], events: Any) -> None:
        from amdllm.training.trainer import train

        train(config, models, env_names, events.put)


def train(plan: Plan, run: TrainingRun) -> Generator[Event, None, None]:
    """Train, and yield what happens. Closing the iterator ends every process of the run."""
    with connected(plan.config, plan.ray_start_env):
        import ray

        if not plan.site.embedded:
            _require_shared(plan, run)
        try:
            yield Stage("starting verl")
            yield from _events_with_proof(plan, plan.delivery, run) if plan.delivery else _events(plan)
        except ray.exceptions.RayError as failure:
            print(failure, file=sys.stderr)
            raise _explain(failure, run) from None
        if timeline := plan.config.ray_kwargs.get("timeline_json_file"):
            ray.timeline(filename=timeline)


def _events_with_proof(plan: Plan, delivery: Delivery, run: TrainingRun) -> Iterator[Event]:
    """By its first metrics the rollout has generated, and its choice of file has reached the log."""
    earlier_bytes, is_due = run.log.stat().st_size, True
    with delivered(delivery, plan.site), closing(_events(plan)) as events:
        for event in events:
            if is_due and isinstance(event, Metrics):
                is_due = False
                sys.stdout.flush()
                yield prove(read_logs([run.log], skip_bytes=earlier_bytes), delivery.source.path)
            yield event


def _events(plan: Plan) -> Generator[Event, None, None]:
    import ray
    from ray.util.queue import Empty, Queue

    events = Queue(actor_options={"num_cpus": 0})
    controller = ray.remote(Controller).options(**_controller_options(plan)).remote()
    done = controller.train.remote(_config_for_verl(plan), plan.models, list(plan.env), events)
    try:
        while not ray.wait([done], timeout=0)[0] or not events.empty():
            try:
                yield events.get(timeout=POLL_S)
            except Empty:
                continue
        ray.get(done)
    finally:
        ray.kill(controller)


def _controller_options(plan: Plan) -> dict[str, Any]:
    """Every actor of the run descends from the controller, and so inherits its environment."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    runtime_env: dict[str, Any] = {"env_vars": plan.env_values()}
    profiler = plan.config.global_profiler
    if profiler.tool == "nsys" and profiler.steps:
        runtime_env["nsight"] = OmegaConf.to_container(profiler.global_tool_config.nsys.controller_nsight_options)
    options = {"num_cpus": 0, "runtime_env": runtime_env}
    if ray_id := plan.site.nodes[0].ray_id:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(ray_id, soft=False)
    return options


def _config_for_verl(plan: Plan) -> DictConfig:
    """verl hands its config to every logger, and variables may hold secrets."""
    config = deepcopy(plan.config)
    config.ray_kwargs.ray_init.pop("runtime_env", None)
    if plan.reward.guard:
        config.reward.custom_reward_function = plan.reward.guard.for_verl()
    OmegaConf.set_struct(config, True)
    return config


def _require_shared(plan: Plan, run: TrainingRun) -> None:
    """verl puts its agent and reward workers on nodes without a GPU too, and they read the model's tokenizer."""
    import ray

    needed = "CPU" if plan.models else "GPU"
    nodes = [node for node in ray.nodes() if node["Alive"] and {needed, "GPU"} & node["Resources"].keys()]
    folders = {"run.dir": run.path}
    if not (checkpoints := Path(plan.config.trainer.default_local_dir)).is_relative_to(run.path):
        folders["trainer.default_local_dir"] = checkpoints
    for key, folder in folders.items():
        folder.mkdir(parents=True, exist_ok=True)
        if blind := blind_nodes(folder, {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}):
            message = f"{', '.join(blind)} cannot read and write {folder}, which every node of a run must share."
            raise refusal(message, key, fix=f"{key}=A_FOLDER_ON_SHARED_STORAGE")


def _explain(failure: Exception, run: TrainingRun) -> Exception:
    cause = failure
    while isinstance(inner := getattr(cause, "cause", None), Exception):  # Each actor on the way wraps it once more.
        cause = inner
    if isinstance(cause, Refusal):
        return Refusal(*cause.problems)
    kind = "" if isinstance(cause, RunFailure) else f"{type(cause).__name__}: "
    return RunFailure(f"{kind}{str(cause).strip()[-1500:]}\n  log: {run.log}")
