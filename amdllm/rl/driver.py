"""What an RL run adds to the common driver: verl's config for the attempt, the fork server and the tuned files."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from amdllm.core.cluster.connection import embedded_env
from amdllm.core.config.trees import flatten
from amdllm.core.planning.paths import FUNCTION_TOOLS, TOOL_CLASSES
from amdllm.core.runs.attempts import ChildAttempt, start_attempt
from amdllm.core.runs.driver import Driver, Events, Shortage, on_node
from amdllm.core.runs.events import Event, Metrics, TunedFiles
from amdllm.core.secrets import as_interpolations, register
from amdllm.core.user_code import file_of, unchanged_or_copy
from amdllm.patches import ports
from amdllm.rl.actors import Controller
from amdllm.rl.config import wanted_parts
from amdllm.rl.fast.start.fork_server import fork_server
from amdllm.rl.nodes import free_and_busy_nodes
from amdllm.rl.plan import Plan
from amdllm.rl.run import TrainingRun
from amdllm.tuned_files.copies import delivered
from amdllm.tuned_files.delivery import Delivery
from amdllm.tuned_files.proof import read_logs


def begin_attempt(run: TrainingRun, is_restart: bool) -> AbstractContextManager[ChildAttempt]:
    return start_attempt(VerlDriver.of(run, is_restart).drive)


class VerlDriver(Driver):
    """Runs verl's trainer, with `config`, in a controller on the node of the first rank."""

    start_stage = "starting verl"

    def __init__(self, plan: Plan, config: DictConfig, log: Path, is_restart: bool) -> None:
        # verl puts its agent and reward workers on nodes without a GPU too, and they read a staged model's tokenizer.
        super().__init__(plan.config, plan.ray_start_env, {"CPU", "GPU"} if plan.models else {"GPU"})
        self.plan, self.config, self._log, self._is_restart = plan, config, log, is_restart
        self._python: str | None = None

    @classmethod
    def of(cls, run: TrainingRun, is_restart: bool) -> Self:
        return cls(run.plan, _verl_config(run, is_restart), run.log, is_restart)

    @contextmanager
    def around_ray(self) -> Iterator[None]:
        register({ports.KEY: secrets.token_hex(32)})
        with nullcontext() if self.address else _python_for_workers(self.plan) as self._python:
            yield

    def shortage(self) -> Shortage | None:
        """The first attempt has the nodes that the plan found. A restart on a cluster chooses them again."""
        if not (self.address and self._is_restart):
            return None
        wanted, gpus = self.job_config.trainer.nnodes, self.job_config.trainer.n_gpus_per_node
        free, busy = free_and_busy_nodes(gpus)
        if len(free) < wanted:
            return Shortage(f"{wanted} x {gpus} GPUs", f"{len(free)} x {gpus}")
        nodes = (*free, *busy)
        resources = replace(self.plan.resources, nodes=nodes, gpus=tuple(node.ray_gpus for node in nodes))
        self.plan = replace(self.plan, resources=resources)
        return None

    def shared_folders(self) -> dict[str, Path]:
        folders, checkpoints = super().shared_folders(), Path(self.job_config.trainer.default_local_dir)
        if not checkpoints.is_relative_to(folders["run.dir"]):
            folders["trainer.default_local_dir"] = checkpoints
        return folders

    def start_controller(self, mailbox: Any) -> tuple[Any, Any]:
        import ray

        options = _controller_options(self.plan, self._python, ray.get_runtime_context().get_node_id())
        controller = ray.remote(Controller).options(**options).remote()
        return controller, controller.train.remote(self.config, self.plan.models, list(self.plan.env), mailbox)

    def around_training(self, events: Events) -> Iterator[Event]:
        yield from self._with_tuned_files(events, self.plan.delivery) if self.plan.delivery else events
        if timeline := self.job_config.ray_kwargs.get("timeline_json_file"):
            import ray

            ray.timeline(filename=timeline)

    def _with_tuned_files(self, events: Events, delivery: Delivery) -> Iterator[Event]:
        """Deliver the tuned files, and report whether the rollout loaded them. The log tells by the first metrics."""
        earlier_bytes, is_due = self._log.stat().st_size, True
        with delivered(delivery, self.plan.resources), closing(events):
            for event in events:
                if is_due and isinstance(event, Metrics):
                    is_due = False
                    proof = delivery.prove(read_logs([self._log], skip_bytes=earlier_bytes))
                    yield TunedFiles(str(proof) or "none was given to a worker", asdict(proof))
                yield event


def _verl_config(run: TrainingRun, is_restart: bool) -> DictConfig:
    config = deepcopy(run.plan.config)
    config.ray_kwargs.ray_init.pop("runtime_env", None)  # The driver takes it from the plan's config.
    _use_code_as_planned(config, run)
    if any(dataset.target for dataset in run.plan.datasets):
        config.data.custom_cls = {"path": "pkg://amdllm.rl.dataset", "name": "Dataset"}
    if guard := run.plan.reward.guard:
        config.reward.custom_reward_function = guard.for_verl()
    _take_over_checkpoints(config, run)
    if is_restart and run.start.step:
        config.trainer.val_before_train = config.trainer.val_only or _is_validation_missing(run)
    if run.changes:  # Its scores would replace those that the earlier experiment has at this step.
        config.trainer.val_before_train = False
    config.run.changed_keys = [change.key for change in run.changes]
    for key, value in flatten(config).items():
        if (interpolated := as_interpolations(value)) != value:  # A worker fills a secret in when it reads that key.
            OmegaConf.update(config, key, interpolated, merge=False)
    OmegaConf.set_struct(config, True)
    return config


def _use_code_as_planned(config: DictConfig, run: TrainingRun) -> None:
    """Point verl at the run's copy of each file of user code that has been edited since the run began."""
    for key, code in run.plan.code.items():
        if (file := file_of(code.path)) and (kept := unchanged_or_copy(file, run.path / code.folder)) != file:
            for name in (key, f"data.{key.rpartition('.')[2]}") if key in (FUNCTION_TOOLS, TOOL_CLASSES) else (key,):
                OmegaConf.update(config, name, str(kept))


def _take_over_checkpoints(config: DictConfig, run: TrainingRun) -> None:
    """Turn off verl's own resuming, which trusts a marker file, and its pruning, which comes before the new save."""
    trainer, checkpoint = config.trainer, run.start.checkpoint
    trainer.max_actor_ckpt_to_keep = trainer.max_critic_ckpt_to_keep = None
    trainer.pop("remove_previous_ckpt_in_save", None)
    trainer.resume_mode = "resume_path" if checkpoint else "disable"
    if checkpoint:
        trainer.resume_from_path = str(checkpoint.path)
        control = config.algorithm.kl_ctrl
        if not any(change.key.endswith(("kl_ctrl.kl_coef", "kl_ctrl.type")) for change in run.changes):
            control.kl_coef = checkpoint.trainer_state().get("adaptive_kl_coef", control.kl_coef)


def _is_validation_missing(run: TrainingRun) -> bool:
    """Whether the last attempt saved the step to resume from, and ended before its scheduled validation."""
    step, every = run.start.step, run.plan.config.trainer.test_freq
    is_due = every > 0 and (step % every == 0 or step == run.state.get("total_steps"))
    names = (name for row in run.metrics.rows if row["step"] == step for name in row)
    return is_due and not any(name.startswith("val-") for name in names)


def _python_for_workers(plan: Plan) -> AbstractContextManager[str | None]:
    """The fork server's `py_executable`, or None where a profiler or a runtime environment chooses the Python."""
    runtime_env = plan.config.ray_kwargs.ray_init.get("runtime_env") or {}
    has_environment = any(runtime_env[key] for key in runtime_env if key != "env_vars")
    if has_environment or plan.config.global_profiler.tool or "quick_start" not in wanted_parts(plan.config.tuned_path):
        return nullcontext()
    return fork_server(embedded_env(plan.ray_start_env) | plan.env_values())


def _controller_options(plan: Plan, python: str | None, here: str) -> dict[str, Any]:
    """Every actor of the run descends from the controller, and so inherits its environment."""
    runtime_env: dict[str, Any] = {"env_vars": plan.env_values()} | ({"py_executable": python} if python else {})
    profiler = plan.config.global_profiler
    if profiler.tool == "nsys" and profiler.steps:
        runtime_env["nsight"] = OmegaConf.to_container(profiler.global_tool_config.nsys.controller_nsight_options)
    return on_node(plan.resources.nodes[0].ray_id or here) | {"runtime_env": runtime_env}
