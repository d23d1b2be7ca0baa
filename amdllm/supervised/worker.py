"""A worker of Ray Train: load the model, train it, report progress, and write the result."""

import math
import os
import shutil
import socket
import time
import traceback
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.torch import get_device
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from amdllm.core.files import MODEL_FILES, replacing, updating
from amdllm.core.hardware.gpus import MASKS
from amdllm.core.problems import Refusal, first_line, refusal
from amdllm.core.runs.checkpoints import TrainerCheckpoint, saved_dtype
from amdllm.core.runs.events import Event, Fault, Heartbeat, Metrics, Notice, Ready, Saved, Stage
from amdllm.models.loading import save_reward_model
from amdllm.models.plan import TINY, copy_processor_files
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from amdllm.patches.transformers import saving_in_the_hubs_layout
from amdllm.supervised.arguments import TrainArgs
from amdllm.supervised.loading import fit_tuned_path, from_pretrained, load_model, load_reference
from amdllm.supervised.trainers import (
    DpoDataset,
    DpoTrainer,
    PreferenceDataset,
    PreferenceTrainer,
    SftDataset,
    SftTrainer,
)

OBJECTIVES: dict[str, tuple[Any, Any]] = {
    "sft": (SftTrainer, SftDataset),
    "dpo": (DpoTrainer, DpoDataset),
    "reward_model": (PreferenceTrainer, PreferenceDataset),
}
METRIC_NAMES = {  # The Trainer's names, and ours.
    "loss": "train/loss",
    "learning_rate": "train/lr",
    "grad_norm": "train/grad_norm",
    "accuracy": "train/accuracy",
    "epoch": "train/epoch",
}


def work(train_args: TrainArgs, mailbox: Any, ray_train: str) -> None:
    """Train and write the model. The last message is the exception that ended the worker, or None from rank 0."""
    try:
        step = _train(train_args, mailbox, ray_train) if train_args.start < train_args.steps else train_args.model_step
        if dist.get_rank() == 0:
            mailbox.post.remote(Stage("writing the model"))
            _write_model(train_args, TrainerCheckpoint.of_step(train_args.folder / "checkpoints", step).path)
    except Stopped:
        pass
    except Exception as cause:
        traceback.print_exc()
        is_ours = isinstance(cause, Refusal | Fault)
        ray.get(
            mailbox.post.remote(cause if is_ours else Fault(f"{type(cause).__name__}: {str(cause).strip()[-1500:]}"))
        )
        raise
    if dist.get_rank() == 0:
        ray.get(mailbox.post.remote(None))


class Stopped(Exception):
    """Ends training after the current step is saved, because the command asked to stop."""


class Reporter(TrainerCallback):
    """Posts progress from rank 0, and makes all ranks agree on when to save and stop."""

    def __init__(self, mailbox: Any, workers: list[dict[str, Any]], save_every_s: float) -> None:
        self._save_every_s, self._saved_at = save_every_s, time.monotonic()
        self._mailbox, self._workers = mailbox, workers
        self._posted_at = self._step_s = 0.0
        self._saved_step, self._is_stopping = -1, False

    @staticmethod
    def best_step(args: Any, state: Any) -> int | None:
        best = args.load_best_model_at_end and state.best_model_checkpoint
        return int(best.rpartition("-")[2]) if best else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # A checkpoint's intervals would override the job's.
        self._post(Ready(state.global_step, state.max_steps, self._workers))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_asked = dist.get_rank() == 0 and math.isfinite(ray.get(self._mailbox.seconds_left.remote()))
        is_due = args.save_strategy != "no" and time.monotonic() - self._saved_at > self._save_every_s
        dist.all_reduce(votes := torch.tensor([int(is_asked), int(is_due)], device=args.device))
        is_last = state.global_step >= state.max_steps
        self._is_stopping = bool(votes[0]) and not is_last
        # A step is timed from the end of the last step, validation or save, so it includes loading its batch.
        self._step_s = time.monotonic() - self._posted_at
        control.should_save |= is_last or self._is_stopping or bool(votes[1])
        control.should_evaluate |= is_last and args.eval_strategy != "no"

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._saved_step:
            control.should_save = False
            control.should_evaluate &= state.global_step < state.max_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        values = {name: float(logs[theirs]) for theirs, name in METRIC_NAMES.items() if theirs in logs}
        self._post(Metrics(state.global_step, values | {"timing_s/step": self._step_s}))
        # In float16, the trainer skips a step whose gradient overflows.
        if not math.isfinite(logs["loss"] + (0 if args.fp16 else logs.get("grad_norm", 0))):
            cause = f"The loss or its gradient is not finite at step {state.global_step}."
            raise Fault(cause, remedy="lower fit.args.learning_rate, in another run.dir")

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._post(Heartbeat())

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        own = [name for name in metrics if name.startswith("eval_") and not name.endswith(("_second", "time"))]
        values = {f"val/{name.removeprefix('eval_')}": float(metrics[name]) for name in own}
        self._post(Metrics(state.global_step, values | {"timing_s/validation": metrics["eval_runtime"]}))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        dist.barrier()
        self._saved_step, self._saved_at = state.global_step, time.monotonic()
        self._post(Saved(state.global_step, {}, {"best_step": self.best_step(args, state)}))
        if self._is_stopping:
            raise Stopped

    def _post(self, event: Event) -> None:
        if dist.get_rank() == 0:
            self._mailbox.post.remote(event)
        self._posted_at = time.monotonic()


class ScheduleRefresher(TrainerCallback):
    """Recomputes the learning rate after a resume, in case the job now has more steps.

    A checkpoint holds the next step's rate under its own schedule. At the end of a decaying schedule, that is 0.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        if state.global_step and isinstance(lr_scheduler, LambdaLR):
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()


def _train(train_args: TrainArgs, mailbox: Any, ray_train: str) -> int:
    """Train, and return the step whose checkpoint becomes the final model."""
    if not train_args.on_cpu:
        # accelerate takes this for the GPU's index. Ray Train counts it by address, which two Ray nodes may share.
        os.environ["LOCAL_RANK"] = str(get_device().index)
    arguments, inputs = _training_arguments(train_args), train_args.folder / "inputs"
    if train_args.config.model == TINY:
        if dist.get_rank() == 0:
            with replacing(inputs / "model") as folder:
                write_tiny_model(folder, WORDS)
        dist.barrier()
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each length, and lengths rarely repeat.
    # First, so that the host never holds both models, and before FSDP is set up, which may load zeros on most ranks.
    parts = {"reference": load_reference(train_args, arguments)} if train_args.config.fit.command == "dpo" else {}
    set_seed(arguments.seed)  # A new head is initialised at random.
    model, tokenizer = load_model(train_args)
    kind, rows = OBJECTIVES[train_args.config.fit.command]
    pad = model.config.get_text_config().pad_token_id if train_args.scores else 0
    train = rows(inputs / "train.arrow", tokenizer, pad)
    tuned = fit_tuned_path(train_args, model, arguments)
    for notice in tuned.notices if dist.get_rank() == 0 else ():
        mailbox.post.remote(Notice(notice))
    workers = _describe_workers(train_args, arguments, ray_train, tuned.path)
    trainer = kind(
        train_args,
        tuned,
        model=model,
        args=arguments,
        processing_class=tokenizer,
        train_dataset=train,
        eval_dataset=rows(inputs / "validation.arrow", tokenizer, pad) if train_args.validates else None,
        data_collator=train.collate,
        callbacks=[Reporter(mailbox, workers, train_args.config.recovery.save_every_s), ScheduleRefresher()],
        **parts,
    )
    trainer.remove_callback(PrinterCallback)
    start = TrainerCheckpoint.of_step(train_args.folder / "checkpoints", train_args.start)
    with tuned.running(model):
        trainer.train(resume_from_checkpoint=str(start.path) if train_args.start else None)
    return Reporter.best_step(arguments, trainer.state) or trainer.state.global_step


def _training_arguments(train_args: TrainArgs) -> TrainingArguments:
    given = train_args.settings("args")
    defaults = {"disable_tqdm": True, "logging_nan_inf_filter": False, "run_name": train_args.folder.name}
    forced = {
        "output_dir": str(train_args.folder / "checkpoints"),
        "logging_steps": 1,
        "remove_unused_columns": False,
        "use_cpu": train_args.on_cpu,
        "save_total_limit": None,  # The command removes old checkpoints, once a new one is on the disk.
        "eval_on_start": given.get("eval_on_start", False) and not train_args.start,
    }
    try:
        return TrainingArguments(**defaults | given | forced)
    except (ValueError, TypeError, OSError) as cause:
        message = f"transformers refuses the trainer's arguments: {first_line(cause)}"
        raise refusal(message, "fit.args", fix="correct that argument") from None


def _describe_workers(
    train_args: TrainArgs, arguments: TrainingArguments, ray_train: str, path: dict[str, str]
) -> list[Any]:
    env = {name: os.environ[name] for name in (*train_args.env, *MASKS) if name in os.environ}
    own = {"role": "trainer", "host": socket.gethostname(), "pid": os.getpid(), "env": env, "rank": dist.get_rank()}
    workers = [None] * dist.get_world_size()
    dist.all_gather_object(workers, own | {"device": str(arguments.device), "ray_train": ray_train, "path": path})
    return workers


def _write_model(train_args: TrainArgs, checkpoint: Path) -> None:
    dtype = getattr(torch, saved_dtype(train_args.settings("args")))
    with updating(train_args.folder / "model", MODEL_FILES) as folder:
        model, tokenizer = from_pretrained(train_args, str(checkpoint), {"dtype": dtype})
        tokenizer.save_pretrained(folder)
        if train_args.scores:
            save_reward_model(model, folder)
        else:
            with saving_in_the_hubs_layout():
                model.save_pretrained(folder)
            copy_processor_files(str(checkpoint), folder)
        for path in folder.glob("*.safetensors"):  # The library lets only their owner read them.
            shutil.copymode(folder / "config.json", path)
