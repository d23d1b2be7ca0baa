"""A user's own rows and reward: trained, changed without permission, changed with it, evaluated and exported."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.support.commands import SHELL, Run, run, train
from tests.support.evaluating import write_rows
from tests.support.json_rows import random_rows
from tests.support.modes import WITNESS
from tests.support.run_folders import page_of

pytestmark = pytest.mark.integration
LR = "actor_rollout_ref.actor.optim.lr"
RECIPE = """
defaults: [grpo_tiny]
data: {train_files: rows.jsonl, val_files: held_out.jsonl, train_batch_size: 24}
reward: {custom_reward_function: {path: reward.py}}
actor_rollout_ref: {actor: {ppo_mini_batch_size: 24}, rollout: {n: 4}}
scoring: {max_failed_share: 0.2}
trainer: {total_training_steps: 1}
"""
# It averages -1.7, as a reward model may. In training it fails on some responses, and on a third of the validation.
REWARD = """
import json, os
from scale import BASE

def compute_score(data_source, solution_str, ground_truth, extra_info):
    in_training = "RAY_RAYLET_PID" in os.environ
    seen = {name: extra_info[name] for name in ("args", "want", "tests") if name in extra_info}
    with open(os.environ["RECORD"] + ".training" * in_training, "a") as file:
        file.write(json.dumps([data_source, ground_truth, seen], sort_keys=True) + "\\n")
    if in_training and (ground_truth == "fails" or (int(ground_truth) % 4 == 0 and len(solution_str) % 2)):
        raise ValueError("no luck")
    return BASE + len(solution_str) % 5 / 10
"""
ROWS = random_rows(random.Random(18), 24)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The commands run one folder above the recipe and its files."""
    root = tmp_path_factory.mktemp("project")
    (files := root / "files").mkdir()
    for name, text in {"mine.yaml": RECIPE, "reward.py": REWARD, "scale.py": "BASE = -1.9"}.items():
        (files / name).write_text(text)
    write_rows(files / "rows.jsonl", ROWS)
    write_rows(files / "held_out.jsonl", [{"question": f"sky {n}", "answer": n} for n in ("1", "2", "fails")])
    return SimpleNamespace(root=root, files=files, folder=root / "run")


def options(project, record):
    path = ":".join(filter(None, [str(WITNESS), SHELL.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "VERL_USE_EXTERNAL_MODULES": "witness", "WITNESS_DIR": str(project.root)}
    return {"cwd": project.root, "env": env | {"RECORD": str(project.root / record)}}


def seen(project, record):
    return {line for line in (project.root / record).read_text().splitlines() if line.startswith('["row')}


@pytest.fixture(scope="module")
def first(project):
    trained = train(project.folder, "+recipe=files/mine.yaml", **options(project, "first"))
    batch, failed = (torch.load(file, weights_only=False) for file in sorted(project.root.glob("batch-*.pt")))
    printed = run("prepare", "files/rows.jsonl", cwd=project.root).stdout
    flags = ["--data", project.files / "rows.jsonl", "--no-base", "--samples", 1, "--cpu"]
    evaluated = run("evaluate", project.folder, *flags, **options(project, "evaluate"))
    assert evaluated.returncode == 0, evaluated.stderr
    return SimpleNamespace(
        rows=trained.metrics, state=trained.json("run.json"), batch=batch, failed=failed, printed=printed
    )


@pytest.fixture(scope="module")
def refused(project, first):
    write_rows(project.files / "rows.jsonl", [row | {"data_source": "row-new"} for row in [*ROWS, *ROWS]])
    (project.files / "scale.py").write_text("BASE = 5.0")
    before = {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}
    argv = ["+recipe=files/mine.yaml", "trainer.total_training_steps=2", f"{LR}=0", "algorithm.adv_estimator=rloo"]
    result = run("train", *argv, f"run.dir={project.folder}", **options(project, "refused"))
    after = {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}
    return SimpleNamespace(result=result, argv=argv, is_untouched=before == after)


@pytest.fixture(scope="module")
def second(project, refused):
    return train(project.folder, *refused.argv, "run.accept_changes=true", **options(project, "second"))


def test_the_reward_gets_each_row_as_typed_in_prepare_the_dry_run_training_and_evaluate(project, first):
    def line(source, truth, fields):
        return json.dumps(
            [source, truth, {k: fields[k] for k in ("args", "want", "tests") if k in fields}], sort_keys=True
        )

    typed = {line(row["data_source"], row["answer"], row) for row in ROWS}
    prepared = map(json.loads, first.printed.splitlines())
    assert {
        line(row["data_source"], row["reward_model"]["ground_truth"], row["extra_info"]) for row in prepared
    } == typed
    assert seen(project, "first") == seen(project, "first.training") == seen(project, "evaluate") == typed


def test_a_failed_reward_gets_the_lowest_score_and_no_positive_advantage(first):
    assert len(first.failed) == round(first.rows[1]["reward/failed_share"] * len(first.batch)) > 0
    assert first.rows[1]["critic/score/max"] < -1.4
    assert {row["rm_scores"].sum().item() for row in first.failed} == {
        min(row["rm_scores"].sum().item() for row in first.batch)
    }
    assert all(row["advantages"].max() <= 0 for row in first.failed)


def test_a_validation_of_which_a_third_fails_has_no_score(first):
    assert {value for row in first.rows for name, value in row.items() if name.startswith("val-core")} == {None}
    assert "1 x ValueError: no luck" in (text := first.state["notices"][0]["text"]) and "has no score" in text


def test_a_resume_that_changes_the_experiment_is_refused_with_the_difference(refused):
    assert refused.result.returncode == 2 and refused.is_untouched
    expected = [
        f"{LR}: 0.003 -> 0",
        "adv_estimator: grpo -> rloo",
        "(24 rows",
        "(48 rows",
        "custom_reward_function.path",
    ]
    assert [text for text in [*expected, "run.accept_changes=true"] if text not in refused.result.stderr] == []
    assert "total_training_steps" not in refused.result.stderr


@pytest.mark.long
def test_with_permission_the_changes_take_effect(project, first, second):
    assert second.metrics[:2] == first.rows
    assert second.series("actor/lr") == [3e-3, 0] and second.series("critic/score/min")[1] >= 0
    assert {json.loads(line)[0] for line in seen(project, "second.training")} == {"row-new"}
    shards = sorted(project.folder.glob("checkpoints/*/actor/model_*.pt"))
    old, new = (torch.load(path, weights_only=False) for path in shards)
    assert all(getattr(old[n], "_local_tensor", old[n]).equal(getattr(new[n], "_local_tensor", new[n])) for n in old)


@pytest.mark.long
def test_the_records_give_both_periods(project, second):
    periods = second.json("experiment.json")["periods"]
    assert [(period["first_step"], period["settings"][LR]) for period in periods] == [(1, 3e-3), (2, 0)]
    assert (
        len(list(project.folder.glob("inputs/train-*.parquet"))) == len(list(project.folder.glob("inputs/code/*"))) == 2
    )
    assert not page_of(project.folder).lacks("Changed from step 2", f"{LR}: 0.003 -> 0")

    assert run("export", project.folder, "--out", project.root / "export").returncode == 0
    card = next((project.root / "export").rglob("README.md")).read_text()
    assert "| 0.003, then 0 from step 2 |" in card and "GRPO and RLOO" in card and str(project.root) not in card


@pytest.mark.long
def test_evaluate_works_from_any_folder_without_the_users_files(project, second, tmp_path):
    shutil.rmtree(project.files)
    flags = ["--no-base", "--samples", 1, "--cpu", "--out", "out.jsonl"]
    result = run("evaluate", project.folder, *flags, **options(project, "elsewhere") | {"cwd": tmp_path})
    assert result.returncode == 0, result.stderr
    assert [json.loads(line)["score"] >= 5 for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [True] * 3
    assert Run(project.folder).json("run.json")["step"] == 2
