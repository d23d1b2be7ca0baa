"""A config on its way to a plan, with a record of each change and each problem."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amdllm.config.compose import Job
from amdllm.config.shipped import read_conf
from amdllm.problems import Problem, first_line, refusal

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
POLICY_PATH, CRITIC_PATH = "actor_rollout_ref.model.path", "critic.model.path"


@contextmanager
def refusing_bad_values() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as cause:
        raise refusal(f"{first_line(cause)}.", str(cause.full_key), fix="mend that value") from None


@dataclass(frozen=True)
class Derived:
    key: str
    value: Any
    reason: str


class Draft:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = deepcopy(job.config)
        self.problems: list[Problem] = []
        self._reasons: dict[str, str] = {}

    def __getitem__(self, key: str) -> Any:
        return OmegaConf.select(self.config, key)

    def is_given(self, key: str) -> bool:
        return key in self.job.given

    def derive(self, key: str, value: Any, reason: str) -> None:
        """Set a key that neither the user nor the recipe has set."""
        if not self.is_given(key) and self.is_read(key):
            self.replace(key, value, reason)

    def replace(self, key: str, value: Any, reason: str) -> None:
        """Set a key, given or not. For a given key, the new value must mean what the old one did."""
        if self[key] != value:
            OmegaConf.update(self.config, key, value, merge=False, force_add=True)
            self._reasons[key] = reason

    def derive_from_conf(self, name: str) -> None:
        for group in read_conf(name):
            for key, value in group["settings"].items():
                self.derive(key, value, group["reason"])

    def derived(self) -> list[Derived]:
        def plain(value: Any) -> Any:
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

        return [Derived(key, plain(self[key]), reason) for key, reason in self._reasons.items()]

    @property
    def has_critic(self) -> bool:
        enabled = self["critic.enable"]
        return self["algorithm.adv_estimator"] == "gae" if enabled is None else bool(enabled)

    @property
    def has_reference(self) -> bool:
        return bool(self["algorithm.use_kl_in_reward"] or self[f"{ACTOR}.use_kl_loss"])

    def is_read(self, key: str) -> bool:
        if key.startswith(("critic.", "trainer.max_critic")):
            return self.has_critic
        return self.has_reference or not key.startswith("actor_rollout_ref.ref.")
