"""What amdllm adds to verl's trainer class: it reports its progress, and saves and stops when it is asked to."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray

from amdllm.runs.checkpoints import Checkpoint
from amdllm.runs.events import Event, Metrics, Pulse, Saved
from amdllm.training.internals import AroundSaving, ValidationWithGaps

PULSE_S = 1.0


class Stopped(Exception):
    pass


class Post:
    """The trainer's end of the mailbox. It is also one of verl's loggers."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def send(self, event: Event) -> None:
        ray.get(self._mailbox.post.remote(event))

    def log(self, data: Mapping[str, Any], step: int) -> None:
        self.send(Metrics(step, _numbers(data)))

    def is_stop_asked(self) -> bool:
        return ray.get(self._mailbox.is_stop_asked.remote())


def reporting(base: type, post: Post) -> type:
    """verl's list of loggers is closed and made inside `fit`, so ours is added from the first hook after that."""

    class Reporting(AroundSaving, ValidationWithGaps, base):
        saved_step = None

        def on_validate_begin(self) -> None:
            self.logger.logger["amdllm"] = post
            super().on_validate_begin()

        def on_train_begin(self) -> None:
            self.logger.logger["amdllm"] = post
            super().on_train_begin()

        def save(self, by_verl: Callable[[], None]) -> None:
            checkpoint = Checkpoint.of_step(Path(self.config.trainer.default_local_dir), self.global_steps)
            try:
                checkpoint.begin()
                by_verl()
            except Exception:
                checkpoint.remove()  # It may be what has filled the disk.
                raise
            self.saved_step = self.global_steps
            post.send(Saved(self.global_steps, _numbers(self.metrics_so_far()), _state_beside_the_files(self)))

        def on_step_end(self) -> None:
            """Before verl wakes the rollout, whose memory a save may need."""
            if self.global_steps < self.total_training_steps and post.is_stop_asked():
                if self.saved_step != self.global_steps:
                    self.save_now()
                self.logger.log(self.metrics_so_far(), self.global_steps)
                raise Stopped
            super().on_step_end()

    return Reporting


def send_pulses(trainer: Any, post: Post) -> None:
    """From a thread, whenever an answer or a phase has been finished. One step can rightly take hours."""

    def progress() -> tuple[int, ...]:
        answers = sum(map(len, list(getattr(trainer.replay_buffer, "partitions", {}).values())))
        return trainer.global_steps, len(getattr(trainer, "timing_raw", ())), answers

    def watch() -> None:
        seen = progress()
        while True:
            time.sleep(PULSE_S)
            if seen != (seen := progress()):
                post.send(Pulse())

    threading.Thread(target=watch, daemon=True).start()


def _state_beside_the_files(trainer: Any) -> dict[str, Any]:
    algorithm = trainer.config.algorithm
    is_adaptive = algorithm.use_kl_in_reward and algorithm.kl_ctrl.type == "adaptive"
    return {"adaptive_kl_coef": float(trainer.kl_ctrl_in_reward.value)} if is_adaptive else {}


def _numbers(data: Mapping[str, Any]) -> dict[str, float]:
    plain = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in data.items()}
    return {name: value for name, value in plain.items() if isinstance(value, int | float)}
