"""The run folders of `sft`, `dpo` and `reward_model`."""

import hashlib
import math
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from amdllm.core.files import replacing
from amdllm.core.problems import refusal
from amdllm.core.runs.checkpoints import (
    ResumePoint,
    TrainerCheckpoint,
    find_trainer_checkpoints,
    latest_start,
    prune_trainer_checkpoints,
)
from amdllm.core.runs.events import Ready, Saved
from amdllm.core.runs.experiment import Change, Content, Experiment, settings_of, stored_config
from amdllm.core.runs.folder import ANOTHER_FOLDER
from amdllm.core.runs.periods import Periods
from amdllm.core.runs.trainer_run import TrainerRun
from amdllm.data.plan import TRAIN
from amdllm.models.folders import model_identity
from amdllm.supervised.plan import SupervisedPlan

ROWS_FORMAT = "1"
# A checkpoint holds the optimizer's settings, which would silently override new ones. The seeds order the rows.
FIXED_ARGUMENTS = (
    "learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "seed", "data_seed",
)  # fmt: skip


class SupervisedRun(TrainerRun):
    own_names = (*TrainerRun.own_names, "checkpoints")
    plan: SupervisedPlan

    def __init__(self, plan: SupervisedPlan) -> None:
        super().__init__(plan, checkpoints=Path(plan.config.run.dir, "checkpoints"))
        self.inputs = self.path / "inputs"
        self.start = self._latest_start()
        self._require_same_job(self._subject(), has_results=bool(self.start.checkpoint) or self.model.exists())
        if self.model.exists() and not (self.start.checkpoint or self.is_done):
            message = f"Training would overwrite the model in {self.path}: it has no checkpoint to resume from."
            raise refusal(message, "run.dir", fix=ANOTHER_FOLDER)
        if self.start.step > plan.steps:
            message = f"{self.path} is at step {self.start.step}, and this job ends at step {plan.steps}."
            raise refusal(message, "run.dir", fix=f"fit.args.max_steps={self.start.step}, or {ANOTHER_FOLDER}")
        self.periods = _periods_of(self.path, plan, resumes=bool(self.start.checkpoint) or self.is_done)
        self.periods.require_permission(step := plan.steps if self.is_done else self.start.step)
        self.periods.require_steps_left(step, plan.steps, "fit.args.max_steps")

    @property
    def is_done(self) -> bool:
        return self.model.exists() and self.state.get("model_after") == self.plan.steps >= self.start.step

    @property
    def model_step(self) -> int:
        """The step of the checkpoint that becomes the final model: the best if one is tracked, or else the last."""
        best = self.start.checkpoint and self.start.checkpoint.trainer_state().get("best_step")
        return best or self.plan.steps

    def begin(self) -> None:
        from pyarrow import feather

        if self.is_done:
            return
        self._write_description(self.start.step, self.plan.env, workers=[])
        self.update(step=self.start.step, total_steps=self.plan.steps)
        self.metrics.rewind(self.start.step)
        for name, table in {"train": self.plan.rows.train, "validation": self.plan.rows.validation}.items():
            if table:  # Uncompressed, so that the workers of a node share one memory map of it.
                with replacing(self.inputs / f"{name}.arrow") as path:
                    feather.write_feather(table.replace_schema_metadata({"format": ROWS_FORMAT}), path, "uncompressed")

    def prepare_restart(self) -> None:
        self.start = self._latest_start()

    def finish(self) -> None:
        """Record the job's last step, and the step whose checkpoint became the model."""
        self.start = self._latest_start()
        self.update(model_after=self.plan.steps, model_step=self.model_step)

    def _on_ready(self, ready: Ready) -> None:
        self.update(step=ready.step, total_steps=ready.total_steps)
        self.metrics.rewind(ready.step)
        self.write_environment(self.plan.resources, self.plan.env, ready.workers)

    def _on_saved(self, saved: Saved) -> None:
        self._verify_and_mark(TrainerCheckpoint.of_step(self.checkpoints, saved.step), saved.trainer_state)
        keep = self.plan.config.fit.args.save_total_limit
        prune_trainer_checkpoints(self.checkpoints, saved.step, saved.trainer_state["best_step"], keep)

    def _latest_start(self) -> ResumePoint:
        return latest_start(self.checkpoints, None, find_trainer_checkpoints)

    def _subject(self) -> dict[str, Any]:
        """What a resume must not change, even with run.accept_changes. run.json stores these names."""
        plan, arguments = self.plan, self.plan.config.fit.args
        return {
            "model": model_identity(plan.model),
            "the data": f"{len(plan.rows.train):,} rows with the checksum {plan.rows.digests[TRAIN]}",
            "the chat template's checksum": hashlib.sha256(plan.template.encode()).hexdigest()[:16],
            "fit.batch_size": plan.config.fit.batch_size,
            "fit.args.fsdp": bool(arguments.get("fsdp")),
            **{f"fit.args.{name}": arguments.get(name) for name in FIXED_ARGUMENTS},
        }


class SftRun(SupervisedRun):
    kind = "sft"


class DpoRun(SupervisedRun):
    kind = "dpo"


class RewardModelRun(SupervisedRun):
    kind = "reward_model"


def _periods_of(run_dir: Path, plan: SupervisedPlan, resumes: bool) -> Periods:
    def reconstruct() -> Experiment | None:
        config = stored_config(run_dir)
        return Experiment(settings_of(config), {}) if config else None

    contents = {key: Content("the rows", digest) for key, digest in plan.rows.digests.items()}
    current = Experiment(settings_of(OmegaConf.to_container(plan.config)), contents)
    return Periods(run_dir, plan, current, reconstruct, resumes)


def changes_since_last_step(run_dir: Path, plan: SupervisedPlan) -> list[Change]:
    """How the plan differs from a run's last period."""
    return _periods_of(run_dir, plan, resumes=True).changes_after(math.inf)
