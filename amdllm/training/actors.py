"""The actor in which the trainer runs. Importing it loads no verl."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from amdllm.config.tuned_path import is_wanted
from amdllm.planning.models import StagedModel
from amdllm.training.quick.heap import import_for_good


class Controller:
    def train(self, config: DictConfig, models: dict[Path, StagedModel], env_names: list[str], mailbox: Any) -> None:
        if is_wanted("quick_start"):
            import_for_good(["amdllm.training.trainer"])
        from amdllm.training.trainer import train

        train(config, models, env_names, mailbox)
