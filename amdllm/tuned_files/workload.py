"""workload.json: what the experts of a training run did in one step, so that `tune` can search for just that."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from amdllm.core.runs.documents import read_document

WORKLOAD_FILE, WORKLOAD_FORMAT = "workload.json", 1
KEY = "tune.workload"
Calls = dict[int, int]  # How often one layer ran, by the number of tokens.


@dataclass(frozen=True)
class Workload:
    rollout: Calls  # On the busiest replica. Empty if the engine did not count them.
    forward: Calls  # On the first rank, as are the rest.
    backward: Calls
    loads: list[list[int]]  # For each layer that has experts, the tokens that each expert got.

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        fix = f"{KEY}= the run folder of a mixture of experts that has trained for a step"
        with read_document(run_dir / WORKLOAD_FILE, WORKLOAD_FORMAT).parsing(KEY, fix=fix) as content:
            calls = [
                dict(zip(_counts(content[name], 1), _counts(content[name].values(), 1), strict=True))
                for name in ("rollout", "forward", "backward")
            ]
            loads = [_counts(layer, 0) for layer in content["loads"]]
            if len(set(map(len, loads))) != 1 or not all(map(any, loads)):
                raise ValueError("its loads do not give tokens to the same number of experts in every layer")
            return cls(calls[0], calls[1], calls[2], loads)

    def as_json(self) -> dict[str, Any]:
        calls = {"rollout": self.rollout, "forward": self.forward, "backward": self.backward}
        ordered = {name: dict(sorted(each.items())) for name, each in calls.items()}
        return {"format": WORKLOAD_FORMAT, **ordered, "loads": self.loads}


def _counts(values: Iterable[Any], least: int) -> list[int]:
    counts = [int(value) for value in values]
    if min(counts, default=least) < least:
        raise ValueError(f"it has a count of {min(counts)}")
    return counts


def by_nearest(calls: Mapping[int, int], sizes: Iterable[int]) -> Counter[int]:
    """Count each call under the size that vLLM would look up for it."""
    sizes, counts = list(sizes), Counter[int]()
    for tokens, count in calls.items():
        counts[min(sizes, key=lambda size: abs(size - tokens))] += count
    return counts


def power_of_2_near(tokens: int) -> int:
    return 2 ** round(math.log2(tokens))
