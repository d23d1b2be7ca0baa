"""metrics.jsonl: one flat object a step."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amdllm.files import write_text

REWARD = "critic/score/mean"


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = read_metrics(path)

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._rewrite()

    def record(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        if self.rows and self.rows[-1]["step"] == step:  # It was saved, or a resumed run has validated it.
            self.rows[-1] |= row
            self._rewrite()
        else:
            self.rows.append(row)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def _rewrite(self) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Without a last line that a kill cut short."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
