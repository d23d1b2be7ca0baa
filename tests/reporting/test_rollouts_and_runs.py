import json

from amdllm.core.runs.rollouts import RolloutWriter, rollout_files
from tests.support.commands import run
from tests.support.run_folders import state, training_run, with_rollouts, write


def group(characters, size=4):
    return [{"prompt": "p", "response": f"start {'x' * characters} end", "reward": 0}] * size


def saved(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_step_keeps_whole_groups_within_its_limit_and_shortens_one_that_is_too_large(tmp_path):
    writer = RolloutWriter(tmp_path, step_bytes=10_000, run_bytes=10**6)
    writer.write(1, [group(1000)] * 5)
    writer.write(2, [group(100_000)])
    first, second = rollout_files(tmp_path).values()
    assert [sample["group"] for sample in saved(first)] == [0] * 4 + [1] * 4
    assert second.stat().st_size <= 10_000 and len(saved(second)) == 4
    assert all(each["is_shortened"] and each["response"].endswith("x end") for each in saved(second))


def test_a_long_run_is_thinned_evenly_also_across_restarts(tmp_path):
    for steps in (range(1, 50), range(50, 100)):
        writer = RolloutWriter(tmp_path, step_bytes=10_000, run_bytes=15_000)
        for step in steps:
            writer.write(step, [group(900, size=1)])
    files = rollout_files(tmp_path)
    assert sum(path.stat().st_size for path in files.values()) <= 15_000
    assert {1, *range(8, 100, 8), 99} <= files.keys()


def test_rollouts_prints_a_step_or_the_worst(tmp_path):
    folder = with_rollouts(training_run(tmp_path))
    worst = json.loads(run("rollouts", folder, "--step", "2", "--worst", "2", "--json").stdout)
    assert [(each["step"], each["row"], each["response"], each["advantage"], each["acc"]) for each in worst] == [
        (2, 0, "response 0 of step 2", -0.5, False),
        (2, 0, "response 1 of step 2", 0.5, False),
    ]
    printed = run("rollouts", folder).stdout
    assert printed.count("prompt 1") == 3 and "reward 3, advantage 0.5; acc true\nresponse 3 of step 3" in printed
    refused = run("rollouts", folder, "--step", "7")
    assert refused.returncode == 2 and "fix: --step 3" in refused.stderr


def test_rollouts_spells_out_escape_codes_and_names_a_damaged_line(tmp_path):
    line = json.dumps({"file_format": 1, "step": 1, "prompt": "p", "response": "\x1b[2Jgone"})
    done = run("rollouts", write(tmp_path, {"run.json": state(), "rollouts/step-1.jsonl": f"{line}\n{{\n"}))
    assert done.returncode == 0 and "\\x1b[2Jgone" in done.stdout and "step-1.jsonl" in done.stderr


def test_runs_lists_status_step_and_score(tmp_path):
    assert json.loads(run("runs", "--json", cwd=tmp_path).stdout) == []
    training_run(tmp_path / "runs/done", updated="1")
    rows = [{"step": step, "train/loss": 4 - step} for step in (1, 2, 3)]
    write(tmp_path / "runs/killed", {"run.json": state("sft", "running", 3, updated="2"), "metrics.jsonl": rows})
    listed = json.loads(run("runs", "--json", cwd=tmp_path).stdout)
    assert [(each["run_dir"], each["kind"], each["status"], each["step"], each["score"]) for each in listed] == [
        (str(tmp_path / "runs/done"), "train", "finished", 10, 0.5),
        (str(tmp_path / "runs/killed"), "sft", "crashed", 3, 1),
    ]
    assert "validation at step 10" in " ".join(run("runs", cwd=tmp_path).stdout.split())
    assert run("runs", tmp_path / "typo").returncode == 2
