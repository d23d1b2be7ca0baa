"""The run folder of `train`."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from amdllm.data.records import DataError
from amdllm.files import replacing
from amdllm.hardware.variables import redact
from amdllm.planning.plan import Plan
from amdllm.problems import Refusal, RunFailure, refusal
from amdllm.runs import resuming
from amdllm.runs.checkpoints import Checkpoint, find_checkpoints, prune
from amdllm.runs.events import Event, Metrics, Notice, Ready, Saved
from amdllm.runs.folder import RunFolder
from amdllm.runs.metrics import MetricsFile
from amdllm.runs.resuming import Start
from amdllm.tuned.proof import Proof


class TrainingRun(RunFolder):
    kind = "train"
    own_names = ("plan.json", "metrics.jsonl", "inputs", "model", "validation")
    plan: Plan

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.model, self.checkpoints = self.path / "model", Path(plan.config.trainer.default_local_dir).resolve()
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self.start = self._first_start()
        if not (self.start.checkpoint and self._is_own(self.start.checkpoint)):
            self.state.pop("subject", None)
        self.require_same(self._subject())
        resuming.require_same_ranks(self.start, plan.config.trainer)

    def begin(self) -> None:
        from amdllm.data.parquet import write_parquet

        if not self.state["step"]:  # A run with results keeps its description until verl has accepted the new one.
            self._describe(workers=[])
            self.update(step=self.start.step)
        for target, source in self.plan.tools.items():
            with replacing(target) as copy:
                copy.write_bytes(source.read_bytes())
        for dataset in self.plan.datasets:
            try:
                if dataset.target:
                    write_parquet(chain.from_iterable(dataset.sources()), dataset.target)
            except DataError as cause:
                raise Refusal(cause.for_key(dataset.key)) from None

    def record(self, event: Event) -> None:
        if isinstance(event, Ready):
            self.update(step=event.step, total_steps=event.total_steps)
            self.metrics.rewind(event.step)
            self._describe(event.workers)
        elif isinstance(event, Metrics | Saved):
            self.metrics.record(event.step, event.values)
            self.update(step=event.step)
            if isinstance(event, Saved):
                self._keep(event)
        elif isinstance(event, Notice):
            notice = {"step": self.state["step"], "text": redact(event.text)}
            self.update(notices=[*self.state.get("notices", []), notice])
        elif isinstance(event, Proof):
            self.update(tuned_files=asdict(event))

    def _keep(self, saved: Saved) -> None:
        """Older checkpoints go only once the new one is known to be whole, and the next start is from that."""
        checkpoint, trainer = Checkpoint.of_step(self.checkpoints, saved.step), self.plan.config.trainer
        if fault := checkpoint.fault():
            raise RunFailure(f"{checkpoint.path} was not saved whole: {fault}. The older checkpoints are kept.")
        checkpoint.seal(**saved.trainer_state)
        self.start = Start(checkpoint)
        roles = [role for role in ("actor", "critic") if (checkpoint.path / role).exists()]
        only_one = trainer.get("remove_previous_ckpt_in_save")
        prune(self.checkpoints, saved.step, {r: 1 if only_one else trainer[f"max_{r}_ckpt_to_keep"] for r in roles})

    def start_again(self) -> None:
        """After a fault, which may have damaged the checkpoint that was the newest."""
        if self.start.checkpoint is None or self._is_own(self.start.checkpoint):
            self.start = resuming.newest_whole(self.checkpoints, last_recorded=self.state["step"])

    def _describe(self, workers: list[dict[str, Any]]) -> None:
        plan = self.plan.as_json()
        self.write_config(plan.pop("config"))
        self.write_json("plan.json", plan)
        self.write_environment(self.plan.site, self.plan.env_values(), workers)

    def _subject(self) -> dict[str, Any]:
        """What a checkpoint's tensors depend on, beside the number of ranks."""
        roles = self.plan.config.actor_rollout_ref
        return {"model": self.plan.model, "strategy": roles.actor.strategy, "lora_rank": roles.model.get("lora_rank")}

    def _is_own(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.resolve().is_relative_to(self.checkpoints)

    def _first_start(self) -> Start:
        trainer = self.plan.config.trainer
        if trainer.resume_mode == "auto":
            start = resuming.newest_whole(self.checkpoints, self.state["step"] or None)
            why = "it has no checkpoint to resume from"
        elif trainer.resume_mode == "resume_path":
            start, why = resuming.as_named(trainer), f"{resuming.RESUME_FROM} is another run's checkpoint"
        else:
            start, why = Start(), "trainer.resume_mode=disable"
        if start.checkpoint and self._is_own(start.checkpoint):
            return start
        saved = trainer.resume_mode != "auto" and any(not c.was_cut_short for c in find_checkpoints(self.checkpoints))
        if saved or self.model.exists():
            elsewhere = saved and not self.checkpoints.is_relative_to(self.path)
            key, folder = ("trainer.default_local_dir", self.checkpoints) if elsewhere else ("run.dir", self.path)
            raise refusal(f"Training would overwrite the results in {folder}: {why}.", key, fix=f"{key}=ANOTHER_FOLDER")
        return start
