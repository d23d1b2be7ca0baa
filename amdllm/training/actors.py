"""The two actors that the driver starts. Importing them loads no verl."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from amdllm.config.tuned_path import is_wanted
from amdllm.planning.models import StagedModel
from amdllm.runs.events import Event
from amdllm.training.quick.heap import import_for_good


class Controller:
    def train(self, config: DictConfig, models: dict[Path, StagedModel], env_names: list[str], mailbox: Any) -> None:
        if is_wanted("quick_start"):
            import_for_good(["amdllm.training.trainer"])
        from amdllm.training.trainer import train

        train(config, models, env_names, mailbox)


class Mailbox:
    """Between the trainer and the driver, neither of which can be called while it works."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._is_stop_asked = False

    def post(self, event: Event) -> None:
        self._events.append(event)

    def collect(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def ask_to_stop(self) -> None:
        self._is_stop_asked = True

    def is_stop_asked(self) -> bool:
        return self._is_stop_asked
