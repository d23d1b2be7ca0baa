"""Where a training run starts: from step 0, or from which checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig

from amdllm.problems import refusal
from amdllm.runs.checkpoints import Checkpoint, find_checkpoints

RESUME_FROM = "trainer.resume_from_path"
CUT_SHORT = "its save was cut short"


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    skipped: list[str] = field(default_factory=list)  # A sentence for each newer one.

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def newest_whole(
    folder: Path, last_recorded: int | None, find: Callable[[Path], list[Checkpoint]] = find_checkpoints
) -> Start:
    """One after the run's last recorded step is left from before the run was set back to an earlier one."""
    skipped, has_lost_one = list[str](), False
    for checkpoint in find(folder):
        is_unrecorded = last_recorded is not None and checkpoint.step > last_recorded
        fault = CUT_SHORT if checkpoint.was_cut_short else checkpoint.fault()
        if not fault and not is_unrecorded:
            return Start(checkpoint, skipped)
        skipped.append(f"{checkpoint.path.name} is skipped: {fault or 'the run has no record of that step'}.")
        has_lost_one |= not (checkpoint.was_cut_short or is_unrecorded)
    if has_lost_one:
        fix = f"restore one from a copy, or remove {folder} to train again from step 0"
        raise refusal(f"No checkpoint in {folder} is whole. {' '.join(skipped)}", "run.dir", fix=fix)
    return Start(None, skipped)


def as_named(trainer: DictConfig) -> Start:
    """verl's users remove a checkpoint's place in the data on purpose, to go on with other data."""
    path = Path(trainer.resume_from_path)
    found = next((other for other in find_checkpoints(path.parent) if other.path.name == path.name), None)
    fault = found.fault(needs_position=False) if found else "there is no such checkpoint"
    if fault := CUT_SHORT if found and found.was_cut_short else fault:
        raise refusal(f"{path} cannot be resumed from: {fault}.", RESUME_FROM, fix="trainer.resume_mode=auto")
    return Start(found)


def require_same_ranks(start: Start, trainer: DictConfig) -> None:
    ranks, keys = trainer.nnodes * trainer.n_gpus_per_node, ("trainer.nnodes", "trainer.n_gpus_per_node")
    if start.checkpoint and (saved := start.checkpoint.ranks or ranks) != ranks:
        message = f"{start.checkpoint.path} was saved by {saved} ranks, and this job has {ranks}."
        raise refusal(message, *keys, fix=f"make {' x '.join(keys)} {saved}, or start anew from its model")
