"""The plan of an RL run: all that `train` checks and derives from a job and the hardware before it starts."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from amdllm.core.config.compose import Job
from amdllm.core.config.workarounds import Workaround
from amdllm.core.hardware.node import Node
from amdllm.core.planning import keys
from amdllm.core.planning.draft import ACTOR, POLICY_PATH, REWARD_MODEL, ROLLOUT, Derived, Draft, drafting
from amdllm.core.planning.environment import (
    Environment,
    Variable,
    add_verl_defaults,
    apply_model_workarounds,
    apply_workarounds,
    public_values,
)
from amdllm.core.planning.paths import REWARD, place_run, resolve_paths
from amdllm.core.planning.plan import JobPlan, decisions_as_json
from amdllm.core.planning.resources import Reach, Resources, check_software, find_resources, ray_start_env
from amdllm.core.secrets import redact
from amdllm.core.user_code import UserCode
from amdllm.data.plan import DatasetPlan, agents_of, plan_datasets, training_rows
from amdllm.environments.plan import check_environment, choose_agent
from amdllm.models import plan as models
from amdllm.models.size import ModelSize
from amdllm.models.traits import traits_of
from amdllm.rewards.plan import choose_scorer, needs_of
from amdllm.rl.memory.plan import Memory, plan_memory
from amdllm.rl.planning import algorithm, batches, lengths, parallel, rewards, tuned_path
from amdllm.rl.planning.adapters import check_adapter, choose_targets, settle_gathering
from amdllm.rl.planning.checkpoints import Disk, limit_checkpoints, plan_disk
from amdllm.rl.planning.decoding import plan_decode_step
from amdllm.rl.planning.environment import add_own_variables, add_verl_switches, plan_ports
from amdllm.rl.planning.layout import Pool, derive_layout, likely_ranks, other_pools
from amdllm.rl.planning.replay import plan_replay
from amdllm.rl.planning.roles import (
    apply_to_other_models,
    apply_to_teachers,
    check_serving,
    check_teachers,
    check_trainable,
    follow_scorer,
    read_reward_model,
)
from amdllm.rl.planning.speed import (
    plan_decoding,
    plan_outputs,
    plan_prefix_caching,
    plan_quick_start,
    plan_weight_sync,
)
from amdllm.rl.planning.tools import Tools, find_user_code
from amdllm.rl.planning.values import check_interpolations, check_values
from amdllm.tuned_files.delivery import Delivery, plan_attention_tiles, plan_delivery, plan_training_tiles
from amdllm.tuned_files.moe.plan import expert_shards


@dataclass(frozen=True, kw_only=True)
class Plan(JobPlan):
    resources: Resources
    derived: list[Derived]
    workarounds: list[Workaround]
    env: dict[str, Variable]
    ray_start_env: dict[str, str | None]
    datasets: list[DatasetPlan]
    models: dict[Path, models.StagedModel]
    reward: rewards.Reward
    memory: Memory | None
    tuned_path: dict[str, tuned_path.Verdict]
    delivery: Delivery | None
    code: dict[str, UserCode]  # By key.
    pools: list[Pool]
    disk: Disk | None
    given: frozenset[str]  # The keys that the user or the recipe set.

    def env_values(self) -> dict[str, str]:
        return public_values(self.env)

    def as_json(self) -> dict[str, Any]:
        return redact(
            {
                **decisions_as_json(self.problems, self.workarounds, self.derived),
                "data": {dataset.key: dataset.as_json() for dataset in self.datasets},
                "reward": self.reward.description,
                "pools": [asdict(pool) for pool in self.pools],
                "disk": self.disk.as_json() if self.disk else None,
                "memory": self.memory.as_json() if self.memory else None,
                "tuned_path": {part: asdict(verdict) for part, verdict in self.tuned_path.items()},
                "env": {name: variable.value for name, variable in self.env.items()},
                "env_owners": {name: variable.owner for name, variable in self.env.items()},
                "config": _in_strict_json(OmegaConf.to_container(self.config)),
            }
        )


def _in_strict_json(tree: Any) -> Any:
    """JSON has no infinity, so a value such as clip_grad=inf becomes text."""
    return json.loads(json.dumps(tree, default=str), parse_constant=str)


def make_plan(job: Job, nodes: Sequence[Node], *, dry: bool, shell: Mapping[str, str] = os.environ) -> Plan:
    """A dry plan may assume the hardware that `platform` names, and only warns of inputs that it cannot reach."""
    with drafting(job) as draft:
        return _make_plan(draft, nodes, dry, shell)


def _make_plan(draft: Draft, nodes: Sequence[Node], dry: bool, shell: Mapping[str, str]) -> Plan:
    """Each step assumes the fixes of the steps before it, so a setting is checked after those that it depends on."""
    check_keys(draft, shell)
    resources = find_resources(draft, nodes, may_assume=dry)
    reach = Reach(must=not dry, on_cluster=not resources.embedded, is_elsewhere=resources.assumed)
    draft.config.platform = resources.platform
    algorithm.check_objective(draft)
    models.assign_models(draft)
    resolve_paths(draft, resources, shell)
    model, run_dir = draft[POLICY_PATH], place_run(draft, draft.job.name, shell)
    _derive_defaults(draft, resources, run_dir)
    _check_trainer(draft, resources)

    changes = models.config_changes(draft, resources)
    sizes = models.read_sizes(draft, changes, reach)
    positions = sizes[ACTOR].positions if ACTOR in sizes else None
    lengths.check_context(draft, positions)
    check_trainable(draft, sizes)
    choose_targets(draft, sizes)
    plan_replay(draft, sizes.get(ACTOR))
    choose_agent(draft)
    scorer = choose_scorer(draft)
    sizes |= {REWARD_MODEL: size} if (size := read_reward_model(draft, scorer, reach)) else {}
    chat = models.read_chat(draft) if ACTOR in sizes else None
    other_models = check_teachers(draft, chat, reach) | {f"{REWARD_MODEL}.rollout": sizes.get(REWARD_MODEL)}
    tools = Tools(draft, code := find_user_code(draft), reach, shell)
    datasets = plan_datasets(draft, chat, tools.schemas(), sizes.get(ACTOR), needs_of(scorer), reach)
    tools.check(chat, datasets)
    tuned_path.plan_images(draft, sizes.get(ACTOR), datasets)
    tuned_path.check_delta_kernels(draft, resources, sizes.get(ACTOR))
    _divide_work(draft, resources, sizes, training_rows(draft, datasets), shell)
    plan_prefix_caching(draft, sizes.get(ACTOR), agents_of(draft, datasets))

    traits = traits_of(sizes.get(ACTOR), expert_shards(draft)) | apply_to_other_models(draft, resources, other_models)
    env, delivery, workarounds = _plan_environment(draft, resources, traits, run_dir, shell)
    if delivery and delivery.source.training:
        plan_training_tiles(draft, delivery.source.training, sizes.get(ACTOR), env)
    in_rollout = plan_decode_step(draft, resources, sizes.get(ACTOR), env)
    memory = plan_memory(draft, resources, sizes, env, tuned_path.may_have_images(draft, datasets))
    parts = tuned_path.verdicts(draft, resources, sizes.get(ACTOR), in_rollout)
    if delivery and delivery.source.attention:
        obstacle = None if parts["decode_attention"].on else parts["decode_attention"].reason
        plan_attention_tiles(draft, delivery.source.attention, sizes.get(ACTOR), obstacle, env)
    disk = plan_disk(draft, resources, sizes, training_rows(draft, datasets))
    reward = rewards.plan_reward(draft, scorer, datasets, chat, code.get(REWARD), env.set_by_user(), reach)
    check_environment(draft, chat, datasets, env.set_by_user(), reach)
    start_env = ray_start_env(draft, resources, workarounds)
    models.use_partial_copies(draft, resources)
    staged = models.stage_models(draft, changes, run_dir / "inputs")
    engine = {draft[f"{ROLLOUT}.name"]} & {"vllm", "sglang"}
    for_images = ["qwen_vl_utils"] * any(dataset.has_media for dataset in datasets)  # verl opens them with it.
    check_software(
        draft, resources, needed=("torch", "verl", *engine, *for_images), tested=("python", "verl", "ray", *engine)
    )

    config = OmegaConf.create(draft.resolved())
    assert isinstance(config, DictConfig), "a mapping went in"
    return Plan(
        name=draft.job.name,
        model=model,
        config=config,
        resources=resources,
        derived=draft.derived(),
        workarounds=workarounds,
        env=dict(sorted(env.variables.items())),
        ray_start_env=start_env,
        datasets=datasets,
        models=staged,
        reward=reward,
        memory=memory,
        tuned_path=parts,
        delivery=delivery,
        problems=draft.distinct_problems(),
        code=code,
        pools=other_pools(draft, resources),
        disk=disk,
        given=frozenset(draft.given),
    )


def check_keys(draft: Draft, shell: Mapping[str, str]) -> None:
    """The checks that need neither hardware nor files."""
    keys.refuse_supervised_keys(draft)
    keys.check_common_keys(draft)
    keys.translate_moved_keys(draft)
    keys.spell_vllm_options(draft)
    check_values(draft, shell)
    draft.derive_from_conf("defaults.yaml")
    check_interpolations(draft, shell, may_wait=True)
    follow_scorer(draft)
    keys.check_unread_keys(draft)


def _derive_defaults(draft: Draft, resources: Resources, run_dir: Path) -> None:
    limit_checkpoints(draft)
    reason = "In the run folder."
    draft.derive("trainer.default_local_dir", str(run_dir / "checkpoints"), reason)
    draft.derive("trainer.validation_data_dir", str(run_dir / "validation"), reason)
    draft.derive("trainer.experiment_name", run_dir.name, "The name of the run folder.")
    draft.derive_from_conf("platform/cpu.yaml" if resources.platform == "cpu" else "platform/gpu.yaml")


def _check_trainer(draft: Draft, resources: Resources) -> None:
    algorithm.check_trainer(draft)
    check_serving(draft, resources)
    algorithm.check_platform(draft, resources)
    algorithm.check_sampling(draft)
    check_adapter(draft, resources)
    keys.check_engine_options(draft)
    algorithm.check_separate_rollout(draft)


def _divide_work(
    draft: Draft, resources: Resources, sizes: dict[str, ModelSize], rows: int | None, shell: Mapping[str, str]
) -> None:
    parallel.check_before_layout(draft, resources, sizes)
    batches.check_batch_fills(draft, rows, likely_ranks(draft, resources))
    derive_layout(draft, resources)
    check_interpolations(draft, shell, may_wait=False)
    parallel.check_after_layout(draft, sizes)
    settle_gathering(draft)
    batches.check_batches(draft, rows)
    batches.check_steps(draft, rows)
    lengths.check_budgets(draft)
    plan_decoding(draft)


def _plan_environment(
    draft: Draft, resources: Resources, traits: set[str], run_dir: Path, shell: Mapping[str, str]
) -> tuple[Environment, Delivery | None, list[Workaround]]:
    env = Environment(draft, resources, shell)
    add_own_variables(env, draft, resources, run_dir)
    add_verl_switches(env, draft, resources)
    plan_ports(draft, resources, env)
    for_models = apply_model_workarounds(draft, resources, env, "train", traits)
    delivery = plan_delivery(draft, resources, env, is_training=True)
    workarounds = apply_workarounds(draft, resources, env, job="train")
    apply_to_teachers(draft, workarounds)
    plan_quick_start(draft, env)
    plan_outputs(draft, resources, env)
    plan_weight_sync(draft, env)
    add_verl_defaults(env)
    return env, delivery, for_models + workarounds
