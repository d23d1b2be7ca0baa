"""A sweep of real training runs."""

import json

import pytest

from tests.support.commands import run
from tests.support.isolation import Watch

pytestmark = pytest.mark.long


def test_two_runs_of_verl_share_one_ray_and_the_one_that_learns_ranks_first(tmp_path):
    watch = Watch()
    words = ["+recipe=grpo_tiny", "-m", "actor_rollout_ref.actor.optim.lr=1e-7,3e-3", "output=json"]
    first = run("train", *words, cwd=tmp_path, env=watch.env)
    assert first.returncode == 0 and watch.processes() == [], first.stderr
    best, other = (result := json.loads(first.stdout))["points"]
    assert best["folder"] == "01-lr_3e-3" and best["value"] > other["value"] + 0.3 and other["step"] == 20
    [folder] = (tmp_path / "runs").iterdir()
    assert (folder / "logs/sweep.log").read_text().count("Ray has started") == 1

    again = run("train", *words, cwd=tmp_path)
    assert json.loads(again.stdout) == result and "of which 2 finished earlier" in again.stderr
