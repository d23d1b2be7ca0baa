"""Run verl's trainer in the controller actor, from the check of its config to the writing of the final model."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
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

from amdllm.core.cluster.nodes import on_nodes
from amdllm.core.files import replacing
from amdllm.core.problems import first_line, refusal
from amdllm.core.runs.events import Notice, Ready, Stage
from amdllm.core.secrets import redact
from amdllm.models.folders import local_folder, write_overlay
from amdllm.models.plan import TINY, StagedModel
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from amdllm.patches.ports import require_guarded_modules
from amdllm.patches.verl_trainer import SAMPLE, filtering_logged_config
from amdllm.rewards.guard import Guard
from amdllm.rl.checks import with_checks
from amdllm.rl.cpu.rollout import CpuReplica
from amdllm.rl.export import export_model
from amdllm.rl.fast.decoding.acceptance import with_draft_metrics
from amdllm.rl.fast.mini_batches import with_mini_batch_grouping
from amdllm.rl.fast.start.concurrent import can_start_concurrently, register_vllm_server, with_concurrent_start
from amdllm.rl.fast.steps import with_quick_steps
from amdllm.rl.inspection import inspect_workers
from amdllm.rl.nodes import has_queue
from amdllm.rl.reporting import Reporter, Stopped, send_heartbeats, with_reporting
from amdllm.rl.reward_inputs import extend_reward_inputs
from amdllm.rl.reward_model import with_reward_model
from amdllm.rl.rollouts import with_saved_rollouts
from amdllm.rl.scoring import CountingSampler, watch_agents
from amdllm.rl.workload import with_workload_record


def train(config: DictConfig, models: dict[Path, StagedModel], env_names: list[str], mailbox: Any) -> None:
    reporter = Reporter(mailbox)
    require_guarded_modules()
    configure_verl_logging()
    RolloutReplicaRegistry.register("transformers", lambda: CpuReplica)
    register_vllm_server()
    _require_no_other_verl_run()
    stage_models(models)
    validate_verl_config(config)
    config.transfer_queue.enable = True
    try:
        reporter.send(Stage("loading the models"))
        trainer, agents = _start(config, reporter)
        # This also waits for the agents, whose start would otherwise look like a stall in the first step.
        trainer.sampler.agent_workers = getattr(agents, "agent_loop_workers", ())
        watch_agents(trainer.sampler.agent_workers, may_truncate=config.data.truncation == "left")
        if config.environment.path:
            ray.get(
                [worker.__ray_call__.remote(_register_environment_agent) for worker in trainer.sampler.agent_workers]
            )
        if Guard.from_verl(config.reward.custom_reward_function):
            extend_reward_inputs(trainer.reward_loop_manager.reward_loop_workers)
        reporter.send(Ready(trainer.global_steps, trainer.total_training_steps, inspect_workers(trainer, env_names)))
        send_heartbeats(trainer, reporter)
        with suppress(Stopped):
            _fit(trainer, agents)
            if not config.trainer.val_only:
                reporter.send(Stage("writing the model"))
                export_model(trainer, Path(config.run.dir, "model"))
    finally:
        tq.close()


def validate_verl_config(config: DictConfig) -> None:
    try:
        validate_config(config, need_reference_policy(config), need_critic(config))
        get_trainer_cls(config.trainer.v1.trainer_mode)
    except Exception as objection:  # Assertions, and whatever its dataclasses raise through Hydra.
        message = f"verl rejects the config: {first_line(objection.__cause__ or objection)}"
        raise refusal(message, fix="change the keys that it names") from objection


def stage_models(models: dict[Path, StagedModel]) -> None:
    for target, model in models.items():
        with replacing(target) as folder:
            if model.source == TINY:
                write_tiny_model(folder, WORDS)
            else:
                write_overlay(folder, _fetch_on_every_node(model.source), model.changes)


def _fetch_on_every_node(model: str) -> Path:
    """Fetch a model on every GPU node. The shared overlay links to it, so its path must be the same on each."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    folders = set(on_nodes(nodes, local_folder, model))
    if len(folders) > 1:
        message = f"The nodes keep {model} at different paths: {', '.join(sorted(map(str, folders)))}."
        raise refusal(message, "model", fix="give every node the same HF_HOME, or put the model on shared storage")
    return folders.pop()


def _require_no_other_verl_run() -> None:
    if not has_queue():
        return
    message = (
        "Another verl run is using this cluster. The two would share one queue, and train on each other's samples."
    )
    raise refusal(message, "cluster.address", fix="wait for it to end, or use another cluster")


def _start(config: DictConfig, reporter: Reporter) -> tuple[Any, Any]:
    """Start the queue, the trainer and its agents, and return the last two."""
    trainer_class = with_checks(with_reward_model(get_trainer_cls(config.trainer.v1.trainer_mode), config))
    trainer_class = with_workload_record(with_quick_steps(with_mini_batch_grouping(trainer_class)))
    trainer_class = with_draft_metrics(trainer_class)
    trainer_class = with_saved_rollouts(trainer_class, config, lambda text: reporter.send(Notice(text)))
    with ThreadPoolExecutor(max_workers=1) as background:
        if is_concurrent := can_start_concurrently(config):
            trainer_class = with_concurrent_start(
                trainer_class, background.submit(tq.init, config.transfer_queue), _create_agents
            )
        else:
            tq.init(config.transfer_queue)
        trainer = with_reporting(trainer_class, reporter)(config=config)
        trainer.sampler = CountingSampler(trainer.replay_buffer, config, lambda text: reporter.send(Notice(text)))
        SAMPLE.set(trainer.sampler, trainer.replay_buffer)
        trainer.init()
    return trainer, trainer.early_agents if is_concurrent else _create_agents(trainer)


def _create_agents(trainer: Any) -> Any:
    custom = trainer.config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
    manager = load_class_from_fqn(custom, "AgentLoopManager") if custom else AgentLoopManagerTQ
    return manager.create(
        config=trainer.config,
        llm_client=trainer.get_llm_client(),
        teacher_client=trainer.get_teacher_client(),
        reward_loop_worker_handles=trainer.get_reward_handles(),
    )


def _register_environment_agent(_worker: Any) -> None:
    import_module("amdllm.rl.environment_agent")


def _fit(trainer: Any, agents: Any) -> None:
    exit_code = 1
    try:
        with filtering_logged_config(_for_loggers):
            trainer.fit(agents)
        exit_code = 0
    finally:
        if hasattr(trainer, "logger"):
            trainer.logger.finish(exit_code=exit_code)


def _for_loggers(config: dict[str, Any]) -> dict[str, Any]:
    """The config as the loggers may record it: with the user's own reward function, and with secrets redacted."""
    if guard := Guard.from_verl(config["reward"]["custom_reward_function"]):
        scorer = guard.scorer
        config["reward"]["custom_reward_function"] = {
            "path": scorer.path,
            "name": scorer.name,
            "reward_kwargs": scorer.kwargs,
        }
    redacted = redact(config)
    # W&B's logger reads its proxy from this config, so a proxy that holds a secret reaches it as a variable.
    if (proxy := config["trainer"].get("wandb_proxy")) != redacted["trainer"].get("wandb_proxy"):
        os.environ["WANDB_HTTPS_PROXY"] = proxy
        del redacted["trainer"]["wandb_proxy"]
    return redacted
