"""The checkpoints of transformers' Trainer. Each is also a model folder, in float32."""

import re
from pathlib import Path

from amdllm.runs.checkpoints import Checkpoint

_STEP = re.compile(r"checkpoint-(\d+)")


class TrainerCheckpoint(Checkpoint):
    @classmethod
    def of_step(cls, folder: Path, step: int) -> "TrainerCheckpoint":
        return cls(step, folder / f"checkpoint-{step}")

    @property
    def was_cut_short(self) -> bool:
        return not self.is_sealed or super().was_cut_short

    def names_expected(self) -> list[str]:
        return ["config.json", "trainer_state.json"]


def find_trainer_checkpoints(folder: Path) -> list[Checkpoint]:
    """The newest first."""
    steps = (int(match[1]) for path in folder.glob("checkpoint-*") if (match := _STEP.fullmatch(path.name)))
    return [TrainerCheckpoint.of_step(folder, step) for step in sorted(steps, reverse=True)]


def prune_trainer_checkpoints(folder: Path, newest: int, best: int | None, keep: int | None) -> None:
    """Those after `newest` are left alone, since the trainer may be writing one."""
    kept = 0
    for checkpoint in (found for found in find_trainer_checkpoints(folder) if found.step <= newest):
        if checkpoint.was_cut_short or (keep and kept >= keep and checkpoint.step != best):
            checkpoint.remove()
        else:
            kept += checkpoint.fault() is None
