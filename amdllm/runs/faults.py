"""Why an attempt at training ended, in words that name a cause and a remedy."""

import re
from dataclasses import dataclass
from pathlib import Path

from amdllm.config.shipped import read_conf

LOG_TAIL_BYTES = 2**18


@dataclass
class Fault(Exception):
    cause: str
    may_pass: bool = False  # Starting again could succeed, as after a dead worker.
    remedy: str | None = None
    stacks: str = ""  # Of the run's processes, where they could still be asked.

    def __reduce__(self) -> tuple:
        return Fault, (self.cause, self.may_pass, self.remedy, self.stacks)


def explained(fault: Fault, log: str = "", kind: str = "train") -> Fault:
    """The error that reaches the command is often a late effect of one that only the log has."""
    for text in (fault.cause, log):
        for known in read_conf("failures.yaml"):
            if re.search(known["pattern"], text):
                cause = f"{known['cause']} {fault.cause}"
                remedy = known["remedy"] if kind == "train" else known.get("remedy_without_verl", known["remedy"])
                return Fault(cause, known.get("may_pass", False), remedy, fault.stacks)
    return fault


def log_since(log: Path, offset: int) -> str:
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
