"""From a job and the hardware to everything that a run needs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from amdllm.config.compose import Job
from amdllm.config.workarounds import Workaround
from amdllm.data.rows import Row
from amdllm.hardware.node import Node
from amdllm.hardware.variables import redact
from amdllm.planning import checks, environment, layout
from amdllm.planning.datasets import plan_datasets
from amdllm.planning.delivery import Delivery, plan_delivery
from amdllm.planning.draft import POLICY_PATH, Derived, Draft, refusing_bad_values
from amdllm.planning.environment import Environment, Variable
from amdllm.planning.models import StagedModel, assign_models, plan_models
from amdllm.planning.paths import place_run, settle_paths
from amdllm.planning.site import Site, find_site
from amdllm.problems import Problem, Refusal, has_error


@dataclass(frozen=True)
class Plan:
    name: str
    model: str  # As the user named it.
    site: Site
    config: DictConfig
    derived: list[Derived]
    workarounds: list[Workaround]
    env: dict[str, Variable]
    ray_start_env: dict[str, str | None]
    datasets: dict[Path, list[Row]]
    models: dict[Path, StagedModel]
    delivery: Delivery | None
    problems: list[Problem]

    @property
    def is_broken(self) -> bool:
        return has_error(self.problems)

    def refuse_if_broken(self) -> None:
        if self.is_broken:
            raise Refusal(*self.problems)

    def env_values(self) -> dict[str, str]:
        return {name: variable.value for name, variable in self.env.items()}

    def as_json(self) -> dict[str, Any]:
        return redact(
            {
                "problems": [asdict(problem) for problem in self.problems],
                "workarounds": [{"name": w.name, "reason": w.reason, "source": w.source} for w in self.workarounds],
                "derived": [asdict(derived) for derived in self.derived],
                "env": self.env_values(),
                "env_owners": {name: variable.owner for name, variable in self.env.items()},
                "config": OmegaConf.to_container(self.config),
            }
        )


def make_plan(job: Job, nodes: Sequence[Node], *, dry: bool, shell: Mapping[str, str] = os.environ) -> Plan:
    """A dry plan may assume the hardware that `platform` names, and only warns of inputs that it cannot reach."""
    with refusing_bad_values():
        return _make_plan(Draft(job), nodes, dry, shell)


def _make_plan(draft: Draft, nodes: Sequence[Node], dry: bool, shell: Mapping[str, str]) -> Plan:
    checks.refuse_unplannable(draft)
    site = find_site(draft, nodes, may_assume=dry)
    draft.config.platform = site.platform
    assign_models(draft)
    settle_paths(draft, site, shell)
    model = draft[POLICY_PATH]
    run_dir = place_run(draft, draft.job.name, shell)
    _derive_verls_folders(draft, run_dir)
    draft.derive_from_conf("defaults.yaml")
    layout.derive_layout(draft, site)
    draft.derive_from_conf("platform/cpu.yaml" if site.platform == "cpu" else "platform/gpu.yaml")
    if (steps := draft["trainer.total_training_steps"]) and steps > draft["trainer.total_epochs"]:
        draft.derive("trainer.total_epochs", steps, "verl stops at the last epoch, even with steps to go.")

    env = Environment(draft, site, shell)
    environment.add_own_variables(env, draft, site, run_dir)
    environment.add_verl_switches(env, draft, site)
    delivery = plan_delivery(draft, site, env)
    workarounds = environment.apply_workarounds(draft, site, env, job="train")
    environment.add_verl_defaults(env)
    ray_start_env = layout.ray_start_env(draft, site, workarounds)

    changes = {key: value for entry in workarounds for key, value in entry.model_config.items()}
    reach = {"must_reach": not dry, "on_cluster": not site.embedded}
    models = plan_models(draft, changes, run_dir / "inputs", **reach)
    datasets = plan_datasets(draft, run_dir / "inputs", **reach)
    problems = [*draft.problems, *checks.find_problems(draft, site)]

    config = OmegaConf.create(OmegaConf.to_container(draft.config, resolve=True))
    assert isinstance(config, DictConfig), "a mapping went in"
    variables = dict(sorted(env.variables.items()))
    return Plan(
        draft.job.name, model, site, config, draft.derived(), workarounds, variables, ray_start_env, datasets, models,
        delivery, problems,
    )  # fmt: skip


def _derive_verls_folders(draft: Draft, run_dir: Path) -> None:
    reason = "In the run folder."
    draft.derive("trainer.default_local_dir", str(run_dir / "checkpoints"), reason)
    draft.derive("trainer.validation_data_dir", str(run_dir / "validation"), reason)
    draft.derive("trainer.experiment_name", run_dir.name, "The name of the run folder.")
