"""What the checks found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from amdllm.problems import Problem, has_error


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    problems: list[Problem] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "error" if has_error(self.problems) else "warning" if self.problems else "ok"

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status,
            "found": self.found,
            "problems": list(map(asdict, self.problems)),
        }
