"""`amdllm report`, and the report that a run leaves as it ends."""

import errno
import json
import os
import signal
import threading
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from amdllm.core.cli import DONE, Output, run_command
from amdllm.core.problems import Refusal, RunFailure
from amdllm.core.runs.folder import RunFolder
from amdllm.report import report
from amdllm.reporting import page
from amdllm.reporting.final_report import leave_report
from tests.support.commands import Run, run
from tests.support.run_folders import Page, training_run, write


class AnyRun(RunFolder):
    kind = "any"
    own_names = ()


@pytest.fixture
def end_run(tmp_path, monkeypatch):
    """A function that runs a command whose run ends by raising `ending`, and returns its exit status."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    plan = SimpleNamespace(name="made up", model="none", config=OmegaConf.create({"run": {"dir": str(tmp_path)}}))

    def end_run(ending=None):
        def command(argv, output):
            with AnyRun.open(plan, leave_report) as opened:
                if ending:
                    raise ending
            print(opened.report.text)
            return DONE

        return run_command(command, "", [])

    return end_run


def test_it_writes_the_page_and_one_json_document_without_torch_ray_or_verl(tmp_path):
    runs = [training_run(tmp_path / "a"), write(training_run(tmp_path / "b", lr=1.0), {"plan.json": "{"})]
    result = run("report", *runs, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
    document, imported = json.loads(result.stdout), {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "numpy" in imported and not imported & {"torch", "ray", "verl", "transformers"}
    assert document["report"] == str(tmp_path / "report.html") and "2 runs" in (tmp_path / "report.html").read_text()
    first, second = document["runs"]
    assert first["metrics"]["odd/one_out"] == {"first": -1, "last": -10, "min": -10, "max": -1, "not_finite": 0}
    assert (first["status"], first["step"], first["damage"], len(second["damage"])) == ("finished", 10, [], 1)


def test_bad_input_is_refused_and_only_a_report_is_overwritten(tmp_path):
    def refusal_of(*argv):
        with pytest.raises(Refusal) as caught:
            report(list(map(str, argv)), Output(as_json=False))
        return str(caught.value)

    folder = training_run(tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert "required: RUN" in refusal_of()
    assert "No such file" in refusal_of(folder, tmp_path / "typo")
    assert "Not a directory" in refusal_of(folder / "run.json")
    assert "is not a run folder, and holds none" in refusal_of(folder / "validation")
    for out in (folder / "metrics.jsonl", folder):
        assert "is not a report, and would be overwritten" in refusal_of(folder, "--out", out)
    assert "cannot be written" in refusal_of(folder, "--out", folder / "run.json/page.html")
    assert [report([str(folder)], Output(as_json=False)) for _ in range(2)] == [DONE, DONE]
    (folder / "report.html").unlink()
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        (None, 0, "finished"),
        (RunFailure("A rank died.\n  fix: ask for fewer"), 1, "Failed A rank died. fix: ask for fewer"),
        (KeyboardInterrupt(), 130, "Interrupted The same command"),
    ],
)
def test_every_ending_leaves_a_report_and_names_it(ending, status, message, end_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("amdllm.reporting.final_report.INTERRUPTED_TIMEOUT_S", 60)
    assert end_run(ending) == status and message in Page((tmp_path / "report.html").read_text()).text
    assert "".join(capsys.readouterr()).endswith(f"{tmp_path}/report.html\n")


def fail(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("target", ["amdllm.reporting.page.render", "amdllm.reporting.files.write_text"])
def test_a_report_that_cannot_be_written_changes_no_outcome(target, end_run, tmp_path, capsys, monkeypatch):
    end_run(KeyboardInterrupt())
    monkeypatch.setattr(target, fail)
    assert end_run(RunFailure("A rank died.")) == 1 and end_run() == 0
    assert Run(tmp_path).json("run.json")["status"] == "finished" and not (tmp_path / "report.html").exists()
    assert f"No space left on device): try `amdllm report {tmp_path}`" in capsys.readouterr().out


def test_ctrl_c_does_not_wait_for_a_slow_report(end_run, tmp_path, capsys, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(page, "render", lambda _: may_go_on.wait(60) and "")
    monkeypatch.setattr("amdllm.reporting.final_report.INTERRUPTED_TIMEOUT_S", 0.05)
    assert end_run(KeyboardInterrupt()) == 130 and "not written (it took too long)" in capsys.readouterr().err
    may_go_on.set()
    assert not (tmp_path / "report.html").exists()


def test_a_page_of_the_users_own_is_left_alone(end_run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert end_run() == 0 and (tmp_path / "report.html").read_text() == "mine"


def test_the_report_is_refreshed_while_a_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("amdllm.core.runs.folder.REFRESH_S", 0.01)
    plan = SimpleNamespace(name="made up", model="none", config=OmegaConf.create({"run": {"dir": str(tmp_path)}}))
    updated, refreshed = threading.Event(), threading.Event()

    def leave(folder, is_interrupted):
        updated.wait()
        outcome = leave_report(folder, is_interrupted)
        refreshed.set()
        return outcome

    with AnyRun.open(plan, leave) as opened:
        opened.update(step=7)
        updated.set()
        assert refreshed.wait(60)
        assert not Page((tmp_path / "report.html").read_text()).lacks("running", "Steps 7")
    assert "finished" in Page((tmp_path / "report.html").read_text()).text
