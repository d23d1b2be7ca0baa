"""rollouts/step-N.jsonl: some whole groups of the samples that each step trained on, within a size limit."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from amdllm.core.files import replacing
from amdllm.core.problems import shortened
from amdllm.core.secrets import without_secrets

ROLLOUTS_FOLDER, ROLLOUTS_FORMAT = "rollouts", 1
Sample = dict[str, Any]
MIN_TEXT_CHARACTERS = 100


def rollout_files(run_dir: Path) -> dict[int, Path]:
    """The files by step, in order."""
    paths = (run_dir / ROLLOUTS_FOLDER).glob("step-*.jsonl")
    return dict(sorted((int(found[1]), path) for path in paths if (found := re.fullmatch(r"step-([0-9]+)", path.stem))))


class RolloutWriter:
    def __init__(self, run_dir: Path, step_bytes: float, run_bytes: float) -> None:
        self._folder, self._step_bytes, self._run_bytes = (
            run_dir / ROLLOUTS_FOLDER,
            min(step_bytes, run_bytes),
            run_bytes,
        )
        self._sizes = {step: path.stat().st_size for step, path in rollout_files(run_dir).items()}

    def write(self, step: int, groups: Iterable[Sequence[Sample]]) -> None:
        """Write groups until one does not fit. If the first does not, its texts are shortened."""
        data = b""
        for number, group in enumerate(groups):
            samples = [{"file_format": ROLLOUTS_FORMAT, "step": step, "group": number} | sample for sample in group]
            if len(data) + len(lines := _lines(samples)) > self._step_bytes:
                data = data or self._shortened_to_fit(samples)
                break
            data += lines
        if data:
            with replacing(self._path(step)) as path:
                path.write_bytes(data)
            self._sizes[step] = len(data)
            self._thin(newest=step)

    def _shortened_to_fit(self, samples: Sequence[Sample]) -> bytes:
        limit = int(self._step_bytes) // len(samples)
        while limit >= MIN_TEXT_CHARACTERS:
            cut = [
                {name: shortened(value, limit) if isinstance(value, str) else value for name, value in sample.items()}
                for sample in samples
            ]
            if len(lines := _lines([sample | {"is_shortened": True} for sample in cut])) <= self._step_bytes:
                return lines
            limit = limit * 3 // 4
        return b""

    def _thin(self, newest: int) -> None:
        """Delete every second step first, then every second of the rest, and so on. Step 1 and the newest go last."""
        while sum(self._sizes.values()) > self._run_bytes:
            step = min(self._sizes, key=lambda step: (step == newest, step == 1, step & -step, step))
            self._path(step).unlink(missing_ok=True)
            del self._sizes[step]

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}.jsonl"


def _lines(samples: Sequence[Sample]) -> bytes:
    strict = json.loads(json.dumps(samples, default=str), parse_constant=lambda _: None)  # JSON has no NaN.
    text = "".join(f"{json.dumps(sample, ensure_ascii=False)}\n" for sample in strict)
    return without_secrets(text).encode(errors="backslashreplace")
