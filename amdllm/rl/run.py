"""The run folder of `train`: where it resumes, what it records, and which checkpoints it keeps."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from amdllm.core.cache import stamp
from amdllm.core.config.shipped import read_conf
from amdllm.core.config.trees import is_under
from amdllm.core.planning.draft import CRITIC_PATH
from amdllm.core.problems import Refusal, RunFailure, refusal
from amdllm.core.runs.checkpoints import (
    EXTRA,
    RESUME_FROM,
    Checkpoint,
    ResumePoint,
    best_steps,
    find_checkpoints,
    latest_start,
    named_start,
    prune,
    require_same_ranks,
)
from amdllm.core.runs.events import Ready, Saved
from amdllm.core.runs.experiment import Change, Content
from amdllm.core.runs.folder import ANOTHER_FOLDER
from amdllm.core.runs.metrics import validation_scores
from amdllm.core.runs.rollouts import rollout_files
from amdllm.core.runs.trainer_run import TrainerRun
from amdllm.data.records import DataError
from amdllm.rl.experiment import periods_of
from amdllm.rl.plan import Plan


class TrainingRun(TrainerRun):
    kind = "train"
    own_names = (*TrainerRun.own_names, "validation")
    plan: Plan

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, checkpoints=Path(plan.config.trainer.default_local_dir).resolve())
        self.start = self._first_start()
        resumes = bool(self.start.checkpoint and self._is_own(self.start.checkpoint))
        self._require_same_job(self._subject(), has_results=resumes)
        require_same_ranks(self.start, plan.config.trainer)
        self.periods = periods_of(self.path, plan, resumes)
        self._refuse_changes_without_effect()
        self.periods.require_permission(self.start.step)
        self._pending: Ready | None = None  # An attempt with a changed experiment, until it takes its first step.
        in_place = (source for dataset in plan.datasets if not dataset.target for source in dataset.sources())
        self._data_stamps = {file: stamp(file) for source in in_place for file in source.files}

    @property
    def changes(self) -> list[Change]:
        """How the job differs from the experiment of the checkpoint that the next attempt resumes."""
        return self.periods.changes_after(self.start.step)

    def begin(self) -> None:
        from amdllm.data.readers.parquet import write_parquet

        if not self.state["step"]:  # A run with results keeps its description until verl has accepted the new one.
            self._write_description(self.start.step, self.plan.env_values(), workers=[])
            self.update(step=self.start.step)
        for code in self.plan.code.values():
            code.copy_into(self.path)
        for dataset in self.plan.datasets:
            try:
                if dataset.target and not dataset.target.exists():  # Its name holds its rows' checksum.
                    write_parquet(chain.from_iterable(dataset.sources()), dataset.target, marks_json=False)
            except DataError as cause:
                raise Refusal(cause.for_key(dataset.key)) from None

    def prepare_restart(self) -> None:
        """Look for the newest complete checkpoint again, since the fault may have damaged the last one."""
        if edited := [file for file, before in self._data_stamps.items() if stamp(file) != before]:
            raise RunFailure(
                f"{edited[0]} has changed during the run.\n  fix: run the command again, to check its rows"
            )
        if self.start.checkpoint is None or self._is_own(self.start.checkpoint):
            self.start = latest_start(self.checkpoints, last_recorded=self.state["step"])

    def _on_ready(self, ready: Ready) -> None:
        """If the experiment has changed, the folder keeps the old description until the first new step is taken."""
        self.periods.require_steps_left(ready.step, ready.total_steps, "trainer.total_training_steps")
        self.update(step=ready.step, total_steps=ready.total_steps)
        last_kept = ready.step or -1  # Without a checkpoint, the first validation may be another experiment's.
        self.metrics.rewind(last_kept)
        for dump in self.path.glob("validation/*.jsonl"):
            if dump.stem.isdecimal() and int(dump.stem) > last_kept:
                dump.unlink()
        for step, path in rollout_files(self.path).items():
            if step > ready.step:
                path.unlink()
        self._pending = ready if self.periods.changes_after(ready.step) else None
        if not self._pending:
            self._write_description(ready.step, self.plan.env_values(), ready.workers)

    def _on_metrics(self, step: int, values: Mapping[str, float]) -> None:
        if self._pending and step > self._pending.step:
            self._write_description(self._pending.step, self.plan.env_values(), self._pending.workers)
            self._pending = None
        super()._on_metrics(step, values)

    def _on_saved(self, saved: Saved) -> None:
        self._on_metrics(saved.step, saved.values)
        checkpoint, trainer = Checkpoint.of_step(self.checkpoints, saved.step), self.plan.config.trainer
        is_extra = saved.is_timed and "trainer.save_freq" in self.plan.given
        self._verify_and_mark(checkpoint, saved.trainer_state | ({EXTRA: True} if is_extra else {}))
        self.start = ResumePoint(checkpoint)
        roles = [role for role in ("actor", "critic") if (checkpoint.path / role).exists()]
        only_one = trainer.get("remove_previous_ckpt_in_save")
        keep = {role: 1 if only_one else trainer[f"max_{role}_ckpt_to_keep"] for role in roles}
        complete = [
            found.step for found in find_checkpoints(self.checkpoints) if found.step <= saved.step and not found.fault()
        ]
        best = best_steps(complete, validation_scores(self.metrics.rows), self.periods.first_steps)
        prune(self.checkpoints, saved.step, dict.fromkeys(keep) if is_extra else keep, best)

    def _refuse_changes_without_effect(self) -> None:
        """Refuse changes that the checkpoint would override, or with which it would not load."""
        fixed = read_conf("experiment.yaml")["fixed"]
        is_fsdp = "fsdp" in self.plan.config.actor_rollout_ref.actor.strategy

        def is_fixed(change: Change) -> bool:
            if change.key == CRITIC_PATH:
                return change.after != str(Content.by_name(None))
            is_optimizer_state = not is_fsdp and is_under(change.key, "*.optim") and not change.key.endswith(".lr")
            return is_optimizer_state or any(is_under(change.key, pattern) for pattern in fixed)

        if changes := list(filter(is_fixed, self.changes)):
            fix = f"{ANOTHER_FOLDER}, with model={self.path} to start from its weights"
            raise self.periods.refusal("has checkpoints that cannot take these changes:", changes, fix)
        if self.changes and self.plan.config.trainer.val_only:
            fix = f"amdllm evaluate {self.path}, or model={self.path} with {ANOTHER_FOLDER}"
            raise self.periods.refusal("would record this validation as its own, though it changes:", self.changes, fix)

    def _subject(self) -> dict[str, Any]:
        """What a checkpoint's tensors depend on, beside the number of ranks."""
        roles = self.plan.config.actor_rollout_ref
        return {"model": self.plan.model, "strategy": roles.actor.strategy, "lora_rank": roles.model.get("lora_rank")}

    def _is_own(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.resolve().is_relative_to(self.checkpoints)

    def _first_start(self) -> ResumePoint:
        """Follow trainer.resume_mode, but refuse to overwrite results that are not being resumed."""
        trainer = self.plan.config.trainer
        if trainer.resume_mode == "auto":
            start = latest_start(self.checkpoints, self.state["step"] or None)
            why = "it has no checkpoint to resume from"
        elif trainer.resume_mode == "resume_path":
            start, why = named_start(trainer), f"{RESUME_FROM} is another run's checkpoint"
        else:
            start, why = ResumePoint(), "trainer.resume_mode=disable"
        if start.checkpoint and self._is_own(start.checkpoint):
            return start
        saved = trainer.resume_mode != "auto" and any(not c.was_cut_short for c in find_checkpoints(self.checkpoints))
        if saved or self.model.exists():
            elsewhere = saved and not self.checkpoints.is_relative_to(self.path)
            key, folder = ("trainer.default_local_dir", self.checkpoints) if elsewhere else ("run.dir", self.path)
            raise refusal(f"Training would overwrite the results in {folder}: {why}.", key, fix=f"{key}=ANOTHER_FOLDER")
        return start
