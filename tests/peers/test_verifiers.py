"""Tasksets of the real verifiers library. `make test-peers` runs these."""

import pytest

from amdllm.data.records import DataError, Reading
from amdllm.data.sources import RowSource
from amdllm.rewards.scorer import Scorer

TASKSET = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    double: int

class Config(vf.TasksetConfig):
    first: int = 0

class Doubling(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def right(self, trace{more}) -> float:
        return float(trace.last_reply == str(self.data.double))

    @vf.metric
    async def length(self, trace) -> float:
        return len(trace.last_reply)

class Doubles(vf.Taskset[Doubling, Config]):
    def load(self):
        for n in range(self.config.first, 100):
            yield Doubling(Data(prompt=f"Double {{n}}", system_prompt="Be brief", double=2 * n), self.config.task)

__all__ = ["Doubles"]
"""


@pytest.fixture(autouse=True)
def tasksets(tmp_path, monkeypatch):
    (tmp_path / "doubles.py").write_text(TASKSET.format(more=""))
    (tmp_path / "in_a_box.py").write_text(TASKSET.format(more=", runtime"))
    monkeypatch.syspath_prepend(tmp_path)


def test_a_taskset_gives_rows_and_scores_them_with_its_own_rewards():
    rows = [record.fields for record in RowSource("verifiers:doubles:first=10:skip=1:size=2", Reading())]
    assert [[message["content"] for message in row["prompt"]] for row in rows] == [
        ["Be brief", f"Double {n}"] for n in (11, 12)
    ]
    score = Scorer({"verifiers": 1.0}).load()
    assert [score(solution_str="22", extra_info=row["extra_info"]) for row in rows] == [
        {"score": 0.5, "right": 1, "length": 2},
        {"score": 0, "right": 0, "length": 2},
    ]


def test_a_taskset_whose_reward_would_be_skipped_is_refused():
    with pytest.raises(DataError, match="needs a runtime"):
        list(RowSource("verifiers:in_a_box", Reading()))
