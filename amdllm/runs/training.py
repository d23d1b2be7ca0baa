"""The run folder of `train`."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from amdllm.data.records import DataError
from amdllm.hardware.variables import redact
from amdllm.planning.plan import Plan
from amdllm.problems import Refusal, refusal
from amdllm.runs.events import Event, Metrics, Ready
from amdllm.runs.folder import ANOTHER_FOLDER, RunFolder
from amdllm.runs.metrics import MetricsFile
from amdllm.tuned.proof import Proof


class TrainingRun(RunFolder):
    kind = "train"
    own_names = ("plan.json", "metrics.jsonl", "inputs", "model", "validation")
    plan: Plan

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.model = self.path / "model"
        self._refuse_to_overwrite()
        self.metrics = MetricsFile(self.path / "metrics.jsonl")

    def begin(self) -> None:
        from amdllm.data.parquet import write_parquet

        if not self.state["step"]:  # A run with results keeps its description until verl has accepted the new one.
            self._describe(workers=[])
        for dataset in self.plan.datasets:
            try:
                if dataset.target:
                    write_parquet(chain.from_iterable(dataset.sources()), dataset.target)
            except DataError as cause:
                raise Refusal(cause.for_key(dataset.key)) from None

    def record(self, event: Event) -> None:
        if isinstance(event, Ready):
            self.metrics.rewind(event.step)
            self._describe(event.workers)
            self.update(step=event.step, total_steps=event.total_steps)
        elif isinstance(event, Metrics):
            self.metrics.record(event.step, event.values)
            self.update(step=event.step)
        elif isinstance(event, Proof):
            self.update(tuned_files=asdict(event))

    def _describe(self, workers: list[dict[str, Any]]) -> None:
        plan = self.plan.as_json()
        self.write_config(plan.pop("config"))
        self.write_json("plan.json", plan)
        self.write_environment(self.plan.site, self.plan.env_values(), workers)

    def _refuse_to_overwrite(self) -> None:
        trainer = self.plan.config.trainer
        checkpoints = Path(trainer.default_local_dir).resolve()
        saved = (checkpoints / "latest_checkpointed_iteration.txt").exists()
        if not saved and not self.model.exists():
            return
        if trainer.resume_mode == "resume_path":
            is_own = Path(trainer.resume_from_path or "").resolve().is_relative_to(checkpoints)
            why = None if is_own else "trainer.resume_from_path is another run's checkpoint"
        elif saved:
            why = "trainer.resume_mode=disable" if trainer.resume_mode == "disable" else None
        else:
            why = "it has no checkpoint to resume from"
        if why:
            elsewhere = saved and not checkpoints.is_relative_to(self.path)
            key, folder = ("trainer.default_local_dir", checkpoints) if elsewhere else ("run.dir", self.path)
            raise refusal(f"Training would overwrite the results in {folder}: {why}.", key, fix=f"{key}=ANOTHER_FOLDER")
        if not self.is_new and self.state.get("model") != redact(self.plan.model):
            message = f"{self.path} holds a run of {self.state.get('model')}, not of {self.plan.model}."
            raise refusal(message, "run.dir", "model", fix=ANOTHER_FOLDER)
