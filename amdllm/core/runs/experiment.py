"""What makes two jobs the same experiment: their settings, and the contents of their data, code and model."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from amdllm.core.config.shipped import read_conf
from amdllm.core.config.trees import flatten, is_under
from amdllm.core.runs.documents import read_document
from amdllm.core.secrets import redact

USER_SECTIONS = (
    "*kwargs",
    "*.override_*",
    "scoring.scorer",
    "judge.request",
    "fit.args",
    "fit.model_args",
)  # With free-form keys.
UNSET = "not set"


class Content(NamedTuple):
    """The identity of a dataset, a model or a piece of code."""

    name: str  # Its location, which is shown but not compared.
    checksum: str

    @classmethod
    def by_name(cls, name: Any) -> "Content":
        """Identify content that has no checksum: it is installed, absent, or readable only by the nodes."""
        return cls(text := redact(str(name or "none")), text)

    def __str__(self) -> str:
        return self.name if self.name == self.checksum else f"{self.name} ({self.checksum})"


class Change(NamedTuple):
    key: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.key}: {self.before} -> {self.after}"


@dataclass(frozen=True)
class Experiment:
    settings: dict[str, Any]  # Flat, and without the keys that conf/experiment.yaml calls free.
    contents: dict[str, Content]  # By config key. Content that could not be read is left out.

    def changes_since(self, old: "Experiment", given: Collection[str] = ()) -> list[Change]:
        """List the differences from `old`. A key that an upgrade of verl added or removed is not one."""
        changes = [
            Change(key, str(old.contents[key]), str(content))
            for key, content in self.contents.items()
            if key in old.contents and old.contents[key].checksum != content.checksum
        ]
        for key in sorted(old.settings | self.settings, key=lambda key: (key not in given, key.count("."), key)):
            before, after = (None if side.settings.get(key) == {} else side.settings.get(key) for side in (old, self))
            is_set_by_user = key in given or any(is_under(key, section) for section in USER_SECTIONS)
            if before != after and (is_set_by_user or key in old.settings.keys() & self.settings):
                change = Change(key, *(UNSET if value is None else str(value) for value in (before, after)))
                is_derived = any(other[1:] == change[1:] for other in changes) and key not in given
                changes += [] if is_derived else [change]
        return changes


def settings_of(config: Any) -> dict[str, Any]:
    """The flat, redacted settings that define a config's experiment, with its run folder written as RUN."""
    rules = read_conf("experiment.yaml")
    free = [pattern for group in rules["free"].values() for pattern in group]
    free += [] if has_critic(config) else ["critic"]
    plain = json.loads(json.dumps(redact(config), default=str), parse_constant=str)
    return {
        key: value.replace(config["run"]["dir"], "RUN") if isinstance(value, str) else value
        for key, value in flatten(plain).items()
        if not any(is_under(key, pattern) for pattern in free) or any(is_under(key, p) for p in rules["never free"])
    }


def has_critic(config: Any) -> bool:
    enabled = config.get("critic", {}).get("enable")
    return config.get("algorithm", {}).get("adv_estimator") == "gae" if enabled is None else bool(enabled)


def stored_config(run_dir: Path) -> dict[str, Any] | None:
    """A run folder's config.yaml, or None if it is missing or damaged."""
    config = read_document(run_dir / "config.yaml").content
    return config if isinstance(run := config.get("run"), dict) and run.get("dir") else None
