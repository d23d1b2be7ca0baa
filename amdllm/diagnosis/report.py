"""What a check found."""

from dataclasses import asdict, dataclass, field
from textwrap import indent
from typing import Any

from amdllm.problems import Problem, has_error


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    problems: list[Problem] = field(default_factory=list)
    is_skipped: bool = False

    @property
    def status(self) -> str:
        if self.problems:
            return "error" if has_error(self.problems) else "warning"
        return "skipped" if self.is_skipped else "ok"

    def __str__(self) -> str:
        problems = [indent(str(problem), " " * 8) for problem in self.problems]
        return "\n".join([f"{self.status:<8}{self.name:<15}{self.found}", *problems])

    def as_json(self) -> dict[str, Any]:
        problems = [asdict(problem) for problem in self.problems]
        return {"name": self.name, "status": self.status, "found": self.found, "problems": problems}


def skipped(*names: str) -> list[Check]:
    return [Check(name, "for the errors above", is_skipped=True) for name in names]
