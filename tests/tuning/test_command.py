"""`amdllm tune` as a user runs it, on a made-up recording."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from amdllm.tuned_files.moe.files import LADDER, read_table
from amdllm.tuning.trials import key_of
from tests.support.commands import SHELL, Run, command, run
from tests.support.experts import write_config
from tests.support.isolation import Watch
from tests.support.made_up_timings import SIZES, formula_us, recording, write_recording
from tests.support.run_folders import Page

pytestmark = pytest.mark.integration
FILE = "configs/E=128,N=768,device_name=Made_up.json"
WITHOUT_VERL = "import sys, runpy; sys.modules['verl'] = None; runpy.run_module('amdllm.tune', run_name='__main__')"


def lines_of(folder):
    return (folder / "trials.jsonl").read_text().splitlines() if (folder / "trials.jsonl").exists() else []


@pytest.mark.long
def test_a_replay_is_repeatable_and_writes_every_batch_size(tmp_path):
    content = recording()
    content["default_us"]["16"] = 1.0
    for row in content["rows"][::3]:
        row["us"]["64"] = None
    (tmp_path / "sweep.json").write_text(json.dumps(content))
    argv = [f"tune.replay={tmp_path}/sweep.json", "tune.trials=20", "tune.seed=3"]
    shown = run("tune", *argv, f"run.dir={tmp_path}/a")
    as_json = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_VERL, *argv, f"run.dir={tmp_path}/b", "output=json"], env=SHELL
    )

    assert shown.returncode == 0 and shown.stderr == ""
    assert all(text in shown.stdout for text in ("default µs", "roofline", "kept default", "timed in a recording"))
    page = Page((tmp_path / "a/report.html").read_text())
    assert shown.stdout.endswith("a/report.html\n") and not page.lacks("Replay", "recorded earlier on Made")
    assert "Damaged" not in page.text and set(page.lines("tuned")[0]) == set(SIZES)
    assert lines_of(tmp_path / "a") == lines_of(tmp_path / "b") and len(lines_of(tmp_path / "a")) == 20 * len(SIZES)
    table, (evidence,) = read_table(tmp_path / "a" / FILE), json.loads(as_json)["files"]
    outcomes = {int(tokens): row["outcome"] for tokens, row in evidence["batch_sizes"].items()}
    assert tuple(table) == LADDER
    assert [outcomes[tokens] for tokens in (1, 2, 16)] == ["tuned", "not searched", "baseline"]
    assert formula_us(1, table[1]) == pytest.approx(evidence["batch_sizes"]["1"]["us"])
    assert {"format": 1, "kind": "tune", "status": "finished"}.items() <= Run(tmp_path / "a").json("run.json").items()

    assert run("tune", *argv, f"run.dir={tmp_path}/a", "tune.batch_sizes=[16]", "tune.trials=21").returncode == 0
    assert read_table(tmp_path / "a" / FILE) == table and len(lines_of(tmp_path / "a")) == 20 * len(SIZES) + 1
    other = run("tune", f"tune.replay={write_recording(tmp_path / 'other.json')}", f"run.dir={tmp_path}/a")
    assert other.returncode == 2 and "results of another job: here recording is" in other.stderr


@pytest.mark.long
def test_ctrl_c_and_kill_9_resume_with_no_trial_repeated(tmp_path):
    folder, watch = tmp_path / "run", Watch()
    argv = [f"tune.replay={write_recording(tmp_path / 'sweep.json')}", f"run.dir={folder}"]
    for number, status, after in ((signal.SIGINT, 130, 30), (signal.SIGKILL, -9, 60)):
        wanted = len(lines_of(folder)) + after
        process = subprocess.Popen(
            command("tune", *argv, "tune.trials=400"), env=SHELL | watch.env, stderr=subprocess.PIPE
        )
        while len(lines_of(folder)) < wanted and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(60) == status and b"Traceback" not in process.stderr.read1()
        assert number == signal.SIGKILL or watch.processes() == []
    for straggler in psutil.wait_procs(watch.processes(), timeout=2)[1]:  # Ray's agents take a minute to notice.
        straggler.kill()
    finished = lines_of(folder)[:-1]
    (folder / "trials.jsonl").write_text("\n".join([*finished, finished[0][:40]]))

    result = run("tune", *argv, "tune.budget_s=2")
    assert result.returncode == 0 and f"resumed after {len(finished)} trials" in result.stdout
    trials = [json.loads(line) for line in lines_of(folder)]
    assert lines_of(folder)[: len(finished)] == finished and len(finished) < len(trials) < 400 * len(SIZES)
    assert len({(trial["tokens"], key_of(trial["config"])) for trial in trials}) == len(trials)
    assert tuple(read_table(folder / FILE)) == LADDER


def test_sigterm_to_the_whole_group_ends_it_as_ctrl_c_does_and_blames_no_trial(tmp_path):
    folder, watch = tmp_path / "run", Watch()
    argv = command("tune", f"tune.replay={write_recording(tmp_path / 'sweep.json')}", f"run.dir={folder}")
    process = subprocess.Popen(
        [*argv, "tune.trials=400"], env=SHELL | watch.env, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while len(lines_of(folder)) < 30 and process.poll() is None:
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGTERM)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 130 and stderr.startswith("interrupted") and len(stderr.splitlines()) < 4, stderr
    assert watch.processes() == [] and not any("crashed" in line for line in lines_of(folder))


def test_a_dry_run_gives_the_recipes_shape_and_name_without_verl(tmp_path):
    argv = ["+recipe=grpo_qwen3_moe", f"model={write_config(tmp_path / 'm')}", "platform=mi300x", "tune.dry_run=true"]
    output = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_VERL, *argv, "output=json"], env=SHELL, cwd=tmp_path
    )
    described = json.loads(output)
    assert described["file"] == "E=128,N=384,device_name=AMD_Instinct_MI300X.json"
    assert {"E": 128, "N": 384, "K": 2048, "topk": 8, "block_shape": None}.items() <= described["shape"].items()
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_ray_is_not_imported_before_its_variables_keep_it_on_loopback():
    modules = "amdllm.tune, amdllm.tuning.moe.tuner, amdllm.tuning.gemm.tuner"
    script = f"import sys, {modules}; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], env=SHELL, check=True)
