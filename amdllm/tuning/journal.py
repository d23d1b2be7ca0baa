"""An append-only JSON Lines file of results, from which a run resumes after a crash at any point."""

import json
import os
from pathlib import Path
from typing import Any

TRIALS_FILE, REBENCHMARKS_FILE = "trials.jsonl", "finals.jsonl"


class Journal:
    def __init__(self, path: Path, kernel: str | None = None) -> None:
        """Load the entries whose `kernel` field matches. Entries for fused MoE have no such field."""
        self.path, self._kernel = path, kernel
        self.entries: list[dict[str, Any]] = []
        self.unreadable = 0  # Lines that a crash of the machine or an edit corrupted. They stay in the file.
        if path.exists():
            self._recover()

    def append(self, entry: dict[str, Any]) -> None:
        entry = entry | {"kernel": self._kernel} if self._kernel else entry
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.entries.append(entry)

    def _recover(self) -> None:
        """Read the file, and remove a last line that a crash truncated."""
        with self.path.open("r+b") as file:
            *lines, unfinished = file.read().split(b"\n")
            if _parse(unfinished):
                lines.append(unfinished)
                file.write(b"\n")
            else:
                file.truncate(file.tell() - len(unfinished))
        parsed = [_parse(line) for line in lines if line.strip()]
        self.entries = [entry for entry in parsed if entry and entry.get("kernel") == self._kernel]
        self.unreadable = parsed.count(None)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and {"stack", "tokens", "config", "us"} <= entry.keys() else None
