import subprocess
import sys
import time
from dataclasses import replace

from benchmarks.step import journal
from benchmarks.step.journal import Run, Step
from benchmarks.step.report import print_starts
from benchmarks.step.timeline import Look, Stretch, Timeline, busy_stretches, side_by_side


def test_a_worker_is_known_by_its_last_name_and_its_waiting_is_left_out():
    titles = ["default_worker.py", "ray::IDLE", "ray::Rank", "ray::Rank.load", "ray::Rank.load", "ray::IDLE"]
    looks = [
        Look(2.0 * n, title, cpu_s) for n, (title, cpu_s) in enumerate(zip(titles, [0, 2, 2, 5, 7, 7], strict=True))
    ]
    assert busy_stretches(looks) == [Stretch("Rank", "starting", 0, 2, 2), Stretch("Rank", "load", 4, 8, 5)]


def test_only_stretches_that_are_alike_and_overlap_are_joined():
    first, other = Stretch("Agent", "starting", 0, 5, 4), Stretch("Rank", "starting", 1, 3, 2)
    beside, later = replace(first, began_s=2, ended_s=6), replace(first, began_s=7, ended_s=9)
    assert side_by_side([later, beside, other, first]) == [Stretch("Agent", "starting", 0, 6, 8, 2), other, later]


def test_a_real_grandchild_is_seen_and_comes_back_from_the_journal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.step.timeline.BUSY_CORES", 0.001)  # Other tests share the cores.
    (tmp_path / "spin.py").write_text("import time\nend = time.time() + 3\nwhile time.time() < end: pass")
    with subprocess.Popen(["sh", "-c", f"{sys.executable} {tmp_path}/spin.py; true"]) as shell:
        timeline = Timeline(shell.pid, time.monotonic())
    stretches = tuple(timeline.stop())
    assert {stretch.kind for stretch in stretches} == {"spin.py"}

    run = Run("0", "a_best", "one", "CPU", "cold", "command", [], "")
    journal.append(tmp_path / "journal", run, Step(1, 4.0, 10, 0.5, {}, None, None, stretches))
    (read,) = journal.read(tmp_path / "journal")
    print_starts([read])
    assert read.steps[0].timeline == stretches and "spin.py" in capsys.readouterr().out
