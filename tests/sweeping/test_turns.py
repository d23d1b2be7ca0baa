"""Whole sweeps of a command that trains nothing. tests/end_to_end/test_sweep.py has one of `train`."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.support.commands import REPOSITORY, SHELL
from tests.support.isolation import Watch
from tests.support.pretend_training import MODULE


@contextmanager
def sweeping(folder, *argv):
    watch, command = Watch(), [sys.executable, "-m", MODULE, "-m", f"run.dir={folder}", "output=json", *argv]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=SHELL | watch.env, cwd=REPOSITORY, **pipes) as process:
        try:
            yield process, watch
            assert psutil.wait_procs(watch.processes(), timeout=30 if process.returncode < 0 else 0)[1] == []
        finally:
            watch.kill()


def sweep(folder, *argv):
    with sweeping(folder, *argv) as (process, _):
        printed, shown = process.communicate(timeout=200)
    assert "Traceback" not in shown
    return process.returncode, json.loads(printed), shown


def read(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"*/{name}"))]


def wait_for_ray(process, folder, runs):
    deadline = time.monotonic() + 200
    while len(list(folder.glob("*/ray.json"))) < runs:
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.1)


@pytest.mark.integration
def test_a_failure_stops_no_other_run_and_the_same_command_goes_on(tmp_path):
    folder = tmp_path / "a sweep, é"
    status, result, shown = sweep(folder, "+x=2", "+y=die,fail_once,nothing")
    assert status == 1 and result["status"] == json.loads((folder / "run.json").read_text())["status"] == "failed"
    assert [(point["values"]["y"], point["rank"], point["error"]) for point in result["points"]] == [
        ("nothing", 1, None), ("die", None, "Its command ended with signal 9."),
        ("fail_once", None, "It was told to fail."),
    ]  # fmt: skip
    assert "ranked by val/loss, lowest first" in shown and f"best        {folder}/02-y_nothing" in shown

    status, result, shown = sweep(folder, "+y=nothing,fail_once", "+x=2")
    assert status == 0 and [state["starts"] for state in read(folder, "run.json")] == [1, 2, 1]
    stored = json.loads((folder / "sweep.json").read_text())
    assert stored["format"] == 1 and [point["folder"] for point in stored["earlier"]] == ["00-y_die"]
    assert [point | {"run_dir": str(folder / point["folder"])} for point in stored["points"]] == result["points"]
    assert "Ray has started" not in (folder / "logs/sweep.log").read_text()


@pytest.mark.long
def test_runs_share_one_ray_that_keeps_nothing_of_them_and_ctrl_c_ends_it(tmp_path):
    with sweeping(tmp_path, "+x=1", "+y=ray,stay_in_ray,nothing") as (process, watch):
        wait_for_ray(process, tmp_path, runs=2)
        watch.sample()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and "the same command goes on" in process.stderr.read()
    first, second = read(tmp_path, "ray.json")
    assert first["node"] == second["node"] and second["survivors"] == [] and watch.listening and not watch.exposed()
    assert int.from_bytes(bytes.fromhex(second["job"]), "little") == second["pid"]
    points = json.loads((tmp_path / "sweep.json").read_text())["points"]
    assert [point["status"] for point in points] == ["finished", "interrupted", "waiting"]


@pytest.mark.long
def test_a_lost_ray_is_started_again_and_a_killed_sweep_leaves_nothing(tmp_path):
    with sweeping(tmp_path, "+x=1", "+y=kill_ray,stay_in_ray") as (process, _):
        wait_for_ray(process, tmp_path, runs=2)
        process.kill()
        process.wait()
    first, second = read(tmp_path, "ray.json")
    assert first["node"] != second["node"] and second["survivors"] == []
