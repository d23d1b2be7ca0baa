import json

import pytest

from amdllm.core.cli import Output
from amdllm.core.problems import Refusal
from amdllm.core.runs.sweeps import Ranking, SweepRun
from amdllm.sft import run_sft
from amdllm.sweeping.plan import plan_sweep
from amdllm.sweeping.summary import plan_as_json
from amdllm.train import SWEPT

LR = "actor_rollout_ref.actor.optim.lr"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(*argv):
    return plan_sweep(["+recipe=grpo_tiny", "-m", "scoring.rehearse=false", *argv], SWEPT)


def finish_the_first(plan):
    with SweepRun.open(plan) as run:
        run.record(Ranking("any", "max", [point.entry for point in plan.points]))
    plan.points[0].path.mkdir()
    (plan.points[0].path / "run.json").write_text('{"status": "finished"}')


def test_a_mistake_in_the_last_point_is_found_before_anything_is_written(tmp_path):
    plan = planned("actor_rollout_ref.actor.ppo_mini_batch_size=8,12")
    with pytest.raises(Refusal, match=r"in: actor_rollout_ref\.actor\.ppo_mini_batch_size=12\n"):
        plan.refuse_if_broken()
    first, last = json.loads(json.dumps(plan_as_json(plan)))["points"]
    assert first["problems"] == [] and last["problems"] and not list(tmp_path.iterdir())
    assert first["config"]["trainer"]["default_local_dir"] == f"{first['run_dir']}/checkpoints"
    with pytest.raises(Refusal, match="in: recipe=grpo_tiyn"):
        planned("+recipe=grpo_tiny,grpo_tiyn")


def test_runs_may_not_share_their_checkpoints():
    [problem] = planned(f"{LR}=1e-3,1e-4", "trainer.default_local_dir=saved").problems
    assert planned(f"{LR}=1e-3,1e-4", problem.fix.strip("'")).problems == []


@pytest.mark.integration
def test_points_keep_their_folders_and_a_finished_one_is_not_ranked_beside_unlike_ones():
    secret = "+ray_kwargs.ray_init.runtime_env.env_vars.MY_TOKEN=made-up"
    finish_the_first(plan := planned(f"{LR}=1e-3,1e-4", secret))
    assert "made-up" not in (plan.points[0].path.parent / "sweep.json").read_text()
    again = planned(f"{LR}=1e-4,0.001", secret, "sweep.metric=actor/entropy", "recovery.restarts=0")
    assert [(point.path, point.is_finished) for point in again.points[::-1]] == [
        (plan.points[0].path, True), (plan.points[1].path, False),
    ]  # fmt: skip

    same = [f"run.dir={plan.config.run.dir}", secret]
    wider = planned(*same, f"{LR}=1e-3", "data.train_batch_size=32,16")
    assert [point.entry.folder for point in wider.points] == ["02-train_batch_size_32", "00-lr_1e-3"]

    longer = [*same, f"{LR}=1e-3,1e-4", "trainer.total_training_steps=30"]
    with pytest.raises(Refusal, match=r"had trainer\.total_training_steps=20"):
        planned(*longer).refuse_if_broken()
    assert [problem.severity for problem in planned(*longer, "sweep.keep_finished=true").problems] == ["warning"]


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "not in format 1"), ("[", "cannot be read")])
def test_a_table_that_cannot_be_read_is_refused(text, message, tmp_path):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(Refusal, match=message):
        planned("run.dir=.")


@pytest.mark.integration
def test_a_dry_sweep_of_sft_plans_each_point_and_writes_nothing(tmp_path, capfd):
    argv = ["+recipe=sft_tiny", "-m", "fit.args.learning_rate=1e-3,3e-3", "fit.dry_run=true"]
    assert run_sft(argv, Output(as_json=True)) == 0 and not list(tmp_path.iterdir())
    points = json.loads(capfd.readouterr().out)["points"]
    assert [point["config"]["fit"]["args"]["learning_rate"] for point in points] == [1e-3, 3e-3]
