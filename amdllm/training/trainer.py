"""verl's trainer, with its metrics sent to the command and its final model written out."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils.config import validate_config
from verl.utils.import_utils import load_class_from_fqn
from verl.utils.logging_utils import configure_verl_logging
from verl.workers.rollout.replica import RolloutReplicaRegistry

from amdllm.planning.models import StagedModel
from amdllm.problems import first_line, refusal
from amdllm.runs.events import Event, Metrics, Ready, Stage
from amdllm.training.cpu.rollout import Replica
from amdllm.training.export import export_model
from amdllm.training.inspection import inspect_workers
from amdllm.training.internals import ValidationWithGaps
from amdllm.training.scoring import CountingSampler
from amdllm.training.staging import stage_models

Emit = Callable[[Event], None]
SAMPLER_POLL_S = 0.1  # verl's 2 s would be most of a small step.


def train(config: DictConfig, models: dict[Path, StagedModel], env_names: list[str], emit: Emit) -> None:
    configure_verl_logging()
    RolloutReplicaRegistry.register("transformers", lambda: Replica)
    _require_cluster_to_ourselves()
    stage_models(models)
    refuse_if_verl_objects(config)
    config.transfer_queue.enable = True
    tq.init(config.transfer_queue)
    try:
        emit(Stage("loading the models"))
        trainer = _reporting(get_trainer_cls(config.trainer.v1.trainer_mode), emit)(config=config)
        trainer.replay_buffer.poll_interval = SAMPLER_POLL_S
        trainer.replay_buffer.sample = CountingSampler(trainer.replay_buffer, config)
        trainer.init()
        agents = _start_agents(trainer)
        emit(Ready(trainer.global_steps, trainer.total_training_steps, inspect_workers(trainer, env_names)))
        _fit(trainer, agents)
        if not config.trainer.val_only:
            emit(Stage("writing the model"))
            export_model(trainer, Path(config.run.dir, "model"))
    finally:
        tq.close()


def refuse_if_verl_objects(config: DictConfig) -> None:
    try:
        validate_config(config, need_reference_policy(config), need_critic(config))
        get_trainer_cls(config.trainer.v1.trainer_mode)
    except Exception as objection:  # Assertions, and whatever its dataclasses raise through Hydra.
        message = f"verl rejects the config: {first_line(objection.__cause__ or objection)}"
        raise refusal(message, fix="change the keys that it names") from objection


def _require_cluster_to_ourselves() -> None:
    try:
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        return
    message = (
        "Another verl run is using this cluster. The two would share one queue, and train on each other's samples."
    )
    raise refusal(message, "cluster.address", fix="wait for it to end, or use another cluster")


def _start_agents(trainer: Any) -> Any:
    custom = trainer.config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
    manager = load_class_from_fqn(custom, "AgentLoopManager") if custom else AgentLoopManagerTQ
    return manager.create(
        config=trainer.config,
        llm_client=trainer.get_llm_client(),
        teacher_client=trainer.get_teacher_client(),
        reward_loop_worker_handles=trainer.get_reward_handles(),
    )


def _fit(trainer: Any, agents: Any) -> None:
    exit_code = 1
    try:
        trainer.fit(agents)
        exit_code = 0
    finally:
        if hasattr(trainer, "logger"):
            trainer.logger.finish(exit_code=exit_code)


def _reporting(base: type, emit: Emit) -> type:
    """verl's list of loggers is closed and made inside `fit`, so ours is added from the first hook after that."""

    class Reporting(ValidationWithGaps, base):
        def on_validate_begin(self) -> None:
            self.logger.logger["amdllm"] = _Logger(emit)
            super().on_validate_begin()

        def on_train_begin(self) -> None:
            self.logger.logger["amdllm"] = _Logger(emit)
            super().on_train_begin()

    return Reporting


class _Logger:
    def __init__(self, emit: Emit) -> None:
        self.emit = emit

    def log(self, data: Mapping[str, Any], step: int) -> None:
        numbers = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in data.items()}
        self.emit(Metrics(step, {name: value for name, value in numbers.items() if isinstance(value, int | float)}))
