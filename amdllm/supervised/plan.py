"""The plan of an `sft`, `dpo` or `reward_model` run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from amdllm.core.config.compose import Job
from amdllm.core.config.trees import flatten, is_under, plain
from amdllm.core.config.workarounds import Workaround
from amdllm.core.hardware.node import Node
from amdllm.core.planning.draft import GPUS, POLICY_PATH, Derived, Draft, drafting
from amdllm.core.planning.environment import Environment, apply_workarounds
from amdllm.core.planning.paths import place_run, resolve_paths
from amdllm.core.planning.plan import JobPlan, decisions_as_json
from amdllm.core.planning.resources import Resources, check_software, ray_start_env
from amdllm.core.problems import error
from amdllm.core.secrets import redact
from amdllm.data.plan import VALIDATION
from amdllm.models.plan import assign_models
from amdllm.models.size import ModelSize
from amdllm.supervised.planning.keys import ARGS, check_supervised_keys, keys_read_by
from amdllm.supervised.planning.layout import divide_model, divide_step, place_workers
from amdllm.supervised.planning.model import check_model, read_turns
from amdllm.supervised.planning.rows import Rows, read_rows
from amdllm.tuned_files.delivery import KEY as TUNING_RUN
from amdllm.tuned_files.delivery import plan_training_tiles
from amdllm.tuned_files.moe.files import TunedFolder

V2 = "RAY_TRAIN_V2_ENABLED"
SAVES_PER_RUN = 10  # Each comes with a validation.
MAX_UNSAVED_STEPS = 500
DPO_LEARNING_RATE = 1e-6


@dataclass(frozen=True, kw_only=True)
class SupervisedPlan(JobPlan):
    resources: Resources
    rows: Rows
    template: str
    stop: str  # The token that ends a response.
    steps: int
    derived: list[Derived]
    workarounds: list[Workaround]
    env: dict[str, str]
    ray_start_env: dict[str, str | None]
    given: frozenset[str]  # The keys that the user or the recipe set.

    def as_json(self) -> dict[str, Any]:
        rows = self.rows
        data = {"train_rows": len(rows.train), "validation_rows": len(rows.validation or ())}
        return redact(
            {
                **decisions_as_json(self.problems, self.workarounds, self.derived),
                "data": data | {"left_out": dict(rows.left_out), "notes": list(rows.notes)},
                "steps": self.steps,
                "env": self.env,
                "config": OmegaConf.to_container(self.config),
            }
        )


def plan_supervised(
    command: str, job: Job, nodes: Sequence[Node], shell: Mapping[str, str] = os.environ
) -> SupervisedPlan:
    with drafting(job) as draft:
        check_supervised_job(draft, command)
        return _plan(draft, nodes, shell)


def check_supervised_job(draft: Draft, command: str) -> None:
    """The checks that need no hardware, no data and no weights."""
    check_supervised_keys(draft, command)
    assign_models(draft, example=f"+recipe={command}_tiny for a demo", generates=command != "reward_model")


def _plan(draft: Draft, nodes: Sequence[Node], shell: Mapping[str, str]) -> SupervisedPlan:
    resources = place_workers(draft, nodes, may_assume=draft["fit.dry_run"])
    place_run(draft, draft.job.name if draft.job.has_recipe else draft["fit.command"], shell)
    resolve_paths(draft, resources, shell)
    size, turns = check_model(draft), read_turns(draft)
    rows = read_rows(draft, turns, size.positions if size else None)
    steps = divide_step(draft, len(rows.train))
    if draft["fit.command"] == "dpo":
        draft.derive(f"{ARGS}.learning_rate", DPO_LEARNING_RATE, "DPO diverges at the trainer's usual rate.")
    divide_model(draft, resources, size)
    _derive_schedule(draft, steps, validates=bool(rows.validation))

    env = Environment(draft, resources, shell)
    workarounds = apply_workarounds(draft, resources, env, job="fit")
    env.offer(_own_variables(draft, resources), "amdllm")
    _plan_tuning_run(draft, size, env)
    start_env = ray_start_env(draft, resources, workarounds)
    check_software(draft, resources, needed=("torch", "transformers", "accelerate"), tested=("ray",))
    return SupervisedPlan(
        name=draft.job.name,
        model=draft[POLICY_PATH],
        config=_own_config(draft),
        resources=resources,
        rows=rows,
        template=str(turns.chat.template),
        stop=turns.stop,
        steps=steps,
        derived=[entry for entry in draft.derived() if entry.key.startswith(("fit.", "trainer.", "ray_kwargs."))],
        workarounds=workarounds,
        env=env.values(),
        ray_start_env=start_env,
        problems=draft.distinct_problems(),
        given=frozenset(draft.given),
    )


def _plan_tuning_run(draft: Draft, size: ModelSize | None, env: Environment) -> None:
    if not draft[TUNING_RUN]:
        return
    if tiles := TunedFolder.read(draft[TUNING_RUN], TUNING_RUN).training:
        plan_training_tiles(draft, tiles, size, env)
    else:
        fix = "leave it out, or tune with tune.training=true"
        draft.problems.append(error("That folder has no tiles for a trainer.", TUNING_RUN, fix=fix))


def _derive_schedule(draft: Draft, steps: int, validates: bool) -> None:
    every = min(max(steps // SAVES_PER_RUN, 1), MAX_UNSAVED_STEPS)
    draft.derive(f"{ARGS}.save_steps", draft[f"{ARGS}.eval_steps"] or every, "A fault then loses little.")
    draft.derive(f"{ARGS}.save_total_limit", 2, "One more than is needed, in case the newest is damaged.")
    if validates:
        draft.derive(f"{ARGS}.eval_strategy", "steps", "There are held-out rows.")
        draft.derive(f"{ARGS}.eval_steps", draft[f"{ARGS}.save_steps"], "With each checkpoint.")
        draft.derive(f"{ARGS}.eval_on_start", draft[f"{ARGS}.eval_strategy"] != "no", "To compare with.")
    for name, off in {"eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}.items():
        if not validates and draft[key := f"{ARGS}.{name}"] not in (None, off):
            draft.reject("There are no rows to validate on.", key, VALIDATION, suggest={key: off})


def _own_variables(draft: Draft, resources: Resources) -> dict[str, str]:
    variables = {
        V2: "1",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # In a folder of its own, a worker would not find a relative path.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Only the command knows which checkpoint to start again from.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "WANDB_DIR": draft["run.dir"],
    }
    if resources.platform == "cpu":  # Ray would give each worker one thread.
        variables["OMP_NUM_THREADS"] = str(max(min(node.cores for node in resources.nodes) // draft[GPUS], 1))
        variables["OMP_WAIT_POLICY"] = "PASSIVE"
    return variables


def _own_config(draft: Draft) -> DictConfig:
    """The resolved config, with only the keys that the command reads."""
    patterns, config = keys_read_by(draft["fit.command"]), OmegaConf.create({})
    for key in flatten(draft.config):
        if key != POLICY_PATH and any(is_under(key, pattern) for pattern in patterns):
            OmegaConf.update(config, key, plain(draft[key]))
    config.model = draft[POLICY_PATH]
    config.data.val_files = config.data.val_files if draft.is_given(VALIDATION) else None
    return config
