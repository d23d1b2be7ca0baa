"""Which weights of a training run are exported, and in which precision."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amdllm.core.config.trees import flatten
from amdllm.core.planning.draft import MODEL, ROLLOUT
from amdllm.core.problems import Problem, refusal, warning
from amdllm.core.runs.checkpoints import CUT_SHORT, Checkpoint, find_checkpoints, find_trainer_checkpoints, saved_dtype
from amdllm.core.runs.documents import LAYOUT_ERRORS, read_document, read_state, unreadable
from amdllm.core.runs.metrics import METRICS_FILE, REWARD, read_metrics
from amdllm.core.runs.periods import Period, read_periods

DTYPES = {
    "bfloat16": ("bf16", "bfloat16"),
    "float16": ("fp16", "float16", "half", "16"),
    "float32": ("fp32", "float32", "32"),
}
CARD_METRICS = (REWARD, "train/loss", "val/loss", "val-core/")
GIVE_A_RUN = "give the run.dir of `amdllm train`, `amdllm sft` or `amdllm dpo`"
COPY_AGAIN = "copy the run folder again, with its JSON and YAML files"


@dataclass(frozen=True)
class TrainedRun:
    path: Path
    state: dict[str, Any]
    config: dict[str, Any]  # Flat.
    environment: dict[str, Any]
    metrics: list[dict[str, Any]]
    periods: list[Period]

    @classmethod
    def read(cls, path: Path) -> "TrainedRun":
        if not (stored := read_state(path)).exists:
            raise refusal(f"{path} is not a run folder: it has no run.json.", fix=GIVE_A_RUN)
        with stored.parsing(fix=COPY_AGAIN) as state:
            kind = state["kind"]
        if kind == "reward_model":
            message = f"{path} holds a reward model, and an export deploys a model that writes text."
            served = f"amdllm serve model={shlex.quote(str(path))} serve.engine.runner=pooling"
            raise refusal(message, fix=f"copy {path / 'model'}, which vLLM serves as it is, or `{served}`")
        if kind not in ("train", "sft", "dpo"):
            raise refusal(f"{path} belongs to `amdllm {kind}`, which trains no model.", fix=GIVE_A_RUN)
        config = flatten(read_document(path / "config.yaml").require(fix=COPY_AGAIN))
        environment = read_document(path / "environment.json").require(fix=COPY_AGAIN)
        try:
            metrics = read_metrics(path / METRICS_FILE, CARD_METRICS)
        except (OSError, *LAYOUT_ERRORS) as cause:
            raise refusal(f"{path / METRICS_FILE} {unreadable(cause)}.", fix=COPY_AGAIN) from None
        return cls(path, state, config, environment, metrics, read_periods(path))

    @property
    def is_supervised(self) -> bool:
        return self.state["kind"] != "train"

    @property
    def dtype(self) -> str:
        """The dtype that an export has by default: the rollout's, in which the policy earned its reward, or SFT's."""
        if self.is_supervised:
            return saved_dtype({name: self.config.get(f"fit.args.{name}") for name in ("bf16", "fp16")})
        written = str(self.config.get(f"{ROLLOUT}.dtype"))
        return next((name for name, spellings in DTYPES.items() if written in spellings), "bfloat16")

    def checkpoints(self) -> list[Checkpoint]:
        """The run's checkpoints. Its own folder is tried before the configured path, as it may have been moved."""
        if self.is_supervised:
            return find_trainer_checkpoints(self.path / "checkpoints")
        named = Path(self.config.get("trainer.default_local_dir") or self.path / "checkpoints")
        return find_checkpoints(self.path / "checkpoints") or find_checkpoints(named)


@dataclass(frozen=True)
class WeightSource:
    step: int
    folder: Path
    is_sharded: bool
    warnings: tuple[Problem, ...] = ()


def choose_source(run: TrainedRun, step: int | None, dtype: str, wants_adapter: bool = False) -> WeightSource:
    """Choose the finished model if its step and dtype fit. Otherwise prefer a checkpoint, which keeps more digits."""
    last, model = run.state.get("model_step") or run.state.get("step", 0), run.path / "model"
    if wants_adapter and not run.config.get(f"{MODEL}.lora_rank"):
        raise refusal(f"{run.path} trained no LoRA adapter with FSDP.", "--adapter", fix="leave out --adapter")
    # The finished model has its adapter merged.
    is_finished = not wants_adapter and run.state.get("status") == "finished" and (model / "config.json").is_file()
    wanted = last if step is None and is_finished else step
    finished = WeightSource(last, model, is_sharded=False) if is_finished and wanted == last else None
    if finished and dtype == run.dtype:
        return finished
    checkpoints, skipped = run.checkpoints(), list[Problem]()
    for checkpoint in (found for found in checkpoints if wanted in (None, found.step)):
        fault = CUT_SHORT if checkpoint.was_cut_short else checkpoint.fault(needs_dataloader_state=False)
        if not fault and run.is_supervised:
            return WeightSource(checkpoint.step, checkpoint.path, is_sharded=False, warnings=tuple(skipped))
        if not fault and (checkpoint.ranks or not finished):
            return _sharded_source(checkpoint, tuple(skipped))
        skipped.append(warning(f"{checkpoint.path} is skipped: {fault}.", fix="none is needed"))
    if finished:
        return finished
    at = "" if step is None else f" of step {step}"
    message = " ".join([f"{run.path} has no finished model or complete checkpoint{at}.", *(p.message for p in skipped)])
    others = [str(found.step) for found in checkpoints if wanted not in (None, found.step)]
    resume = f"resume it: its command again, with run.dir={shlex.quote(str(run.path))}"
    raise refusal(message, *(["--step"] if at else []), fix=f"--step {'|'.join(others)}" if others else resume)


def _sharded_source(checkpoint: Checkpoint, skipped: tuple[Problem, ...]) -> WeightSource:
    actor = checkpoint.path / "actor"
    if not any(actor.glob("model_world_size_*_rank_0.pt")):
        fix = f"python -m verl.model_merger merge --backend megatron --local_dir {actor} --target_dir FOLDER"
        raise refusal(f"{actor} has no FSDP shards, the only kind that `export` merges.", fix=fix)
    return WeightSource(checkpoint.step, actor, is_sharded=True, warnings=skipped)
