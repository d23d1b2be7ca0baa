"""A config on its way to a plan, with a record of each change and each problem."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amdllm.core.config.compose import Job
from amdllm.core.config.shipped import read_conf
from amdllm.core.config.trees import Unset, as_overrides, flatten, is_under, plain, remove_added
from amdllm.core.config.validation import check_value
from amdllm.core.problems import Problem, Refusal, error, first_line, refusal, warning

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MODEL, REFERENCE = "actor_rollout_ref.model", "actor_rollout_ref.ref"
REWARD_MODEL = "reward.reward_model"
VLLM_OPTIONS = f"{ROLLOUT}.engine_kwargs.vllm"
GPUS, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"
POLICY_PATH, CRITIC_PATH = "actor_rollout_ref.model.path", "critic.model.path"
TEACHER_PATH = "distillation.teacher_models.teacher_model.model_path"


@dataclass(frozen=True)
class Derived:
    key: str
    value: Any
    reason: str


class Draft:
    """A job's config while it is planned. The steps of a plan read it, derive keys, and record problems."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = deepcopy(job.config)
        self.problems: list[Problem] = []
        self.given = set(job.given)
        self._reasons: dict[str, str] = {}
        self._before_fixes: dict[str, Any] = {}
        self._old_names: dict[str, Mapping[str, Any]] = {}

    def __getitem__(self, key: str) -> Any:
        return OmegaConf.select(self.config, key)

    def is_given(self, key: str) -> bool:
        return key in self.given

    def written(self) -> dict[str, Any]:
        """The config as flat keys, with interpolations unresolved."""
        return flatten(self.config)

    def set_as_given(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            if value is Unset:
                remove_added(self.config, key, self.job.stock)
                self.given.discard(key)
            else:
                OmegaConf.update(self.config, key, value, merge=False, force_add=True)
                self.given.add(key)

    def reject(self, message: str, *keys: str, suggest: Mapping[str, Any]) -> None:
        """Record an error, and plan on as if its fix had been pasted, so that the fixes of a plan agree."""
        self.problems.append(
            error(self._in_context(message, keys) + self._caution(suggest), *keys, fix=self._as_fix(suggest))
        )
        written = self.written()
        for key in suggest:
            self._before_fixes.setdefault(key, written.get(key, Unset))
            self._reasons.pop(key, None)
        self.set_as_given(suggest)

    def check(self, key: str, value: Any, kind: Any, default: Any = Unset) -> bool:
        """Whether a value fits the annotation `kind`. If not, it is rejected for its likely meaning or `default`."""
        if bad := check_value(key, value, kind, default):
            self.reject(bad.message, key, suggest=bad.suggest)
        return not bad

    def advise(self, message: str, *keys: str, suggest: Mapping[str, Any]) -> None:
        """Record a warning whose fix is the suggested overrides."""
        self.problems.append(
            warning(self._in_context(message, keys) + self._caution(suggest), *keys, fix=self._as_fix(suggest))
        )

    def translate(self, old: str, new: str, value: Any) -> None:
        """Rename a key, with a warning."""
        self.rename(old, new, value)
        self.advise(f"verl does not read this key, so its value goes to {new}.", old, suggest={new: value})

    def rename(self, old: str, new: str, value: Any) -> None:
        """Move a value to another key. A later fix of the new key then resets the old one too."""
        reset = {old: self.job.stock.get(old, Unset)}
        self._old_names[new] = self._old_names.get(old, reset)
        self.replace(new, value, f"Translated from {old}.")
        self._reasons.pop(old, None)
        self.set_as_given({new: value} | ({} if old in self.job.stock else reset))

    def _in_context(self, message: str, keys: Iterable[str]) -> str:
        return message if self._before_fixes.keys().isdisjoint(keys) else f"{message} (With the fixes above.)"

    def _caution(self, suggest: Mapping[str, Any]) -> str:
        patterns, written = read_conf("experiment.yaml")["algorithm"], self.written()
        changes = [
            f"{key} is dropped" if value is Unset else f"{key} becomes {value}"
            for key, value in suggest.items()
            if any(is_under(key, pattern) for pattern in patterns) and key in written and written[key] != value
        ]
        return f" The fix changes the algorithm: {', '.join(changes)}." if changes else ""

    def _as_fix(self, suggest: Mapping[str, Any]) -> str:
        resets = {old: value for key in suggest for old, value in self._old_names.get(key, {}).items()}
        return as_overrides(resets | dict(suggest), self.job.stock)

    def resolved(self) -> Any:
        """The config as plain data, with the values that the user gave in place of the fixes that were assumed."""
        tree: Any = OmegaConf.to_container(self.config, resolve=True)
        for key, value in self._before_fixes.items():
            *sections, name = key.split(".")
            parent: Any = reduce(lambda node, section: node.get(section) or {}, sections, tree)
            if value is Unset:
                parent.pop(name, None)
            elif "${" not in str(value):
                parent[name] = value
        return tree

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
        return [Derived(key, plain(self[key]), reason) for key, reason in self._reasons.items()]

    def distinct_problems(self) -> list[Problem]:
        return list(dict.fromkeys(self.problems))

    @property
    def has_assumed_fixes(self) -> bool:
        """Whether planning has gone on as if some fixes had been pasted."""
        return bool(self._before_fixes)

    @property
    def has_critic(self) -> bool:
        enabled = self["critic.enable"]
        return self["algorithm.adv_estimator"] == "gae" if enabled is None else bool(enabled)

    @property
    def has_reference(self) -> bool:
        return bool(self["algorithm.use_kl_in_reward"] or self[f"{ACTOR}.use_kl_loss"])

    @property
    def ranks(self) -> int:
        return self[GPUS] * self[NODES]

    @property
    def lora_rank(self) -> int:
        return max(self[f"{MODEL}.lora.rank"] or 0, 0) or self[f"{MODEL}.lora_rank"] or 0

    def is_read(self, key: str) -> bool:
        """False for a key of a critic, reward model or reference model that the job does not have."""
        if key.startswith(("critic.", "trainer.max_critic")):
            return self.has_critic
        if key.startswith(f"{REWARD_MODEL}.rollout."):
            return bool(self[f"{REWARD_MODEL}.enable"])
        return self.has_reference or not key.startswith(f"{REFERENCE}.")


@contextmanager
def drafting(job: Job) -> Iterator[Draft]:
    """The frame of every plan. A refusal that ends planning early also lists the problems recorded until then."""
    draft = Draft(job)
    try:
        with refusing_bad_values():
            yield draft
    except Refusal as refused:
        raise Refusal(*dict.fromkeys([*draft.problems, *refused.problems])) from None


@contextmanager
def refusing_bad_values() -> Iterator[None]:
    """Turn OmegaConf's errors, such as an interpolation that cannot be resolved, into refusals."""
    try:
        yield
    except OmegaConfBaseException as cause:
        raise refusal(f"{first_line(cause)}.", str(cause.full_key), fix="correct that value") from None
