import json
from dataclasses import replace
from itertools import accumulate, count

import pytest

from benchmarks.step import journal
from benchmarks.step.journal import Run, Step
from benchmarks.step.ratios import all_ratios
from benchmarks.step.report import print_report, write_results

CLOCK = count()


def run(arm, seconds, machine="one", caches="cold", tokens=1000, reward=0.5, loop_ms=None):
    ends = enumerate(accumulate(seconds), 1)
    steps = [Step(number, ended, tokens, reward, {"gen": 1.0}, 0.3, 50.0, (), loop_ms) for number, ended in ends]
    return Run(f"{next(CLOCK):06}", arm, machine, f"GPU {machine}", caches, "command", [], "", None, steps)


def test_throughput_leaves_out_the_first_step_and_steps_that_one_side_lacks():
    ratio = all_ratios([run("a_best", [170, 20, 30, 99]), run("a_amdllm", [80, 10, 10])])["a_best"]
    assert (ratio.value, ratio.each_step) == (2.5, [2, 3])


def test_the_fastest_baseline_meets_the_latest_amdllm():
    runs = [run("b_best", [1, 20]), run("b_amdllm", [1, 5]), run("b_best", [1, 40]), run("b_amdllm", [1, 10])]
    assert all_ratios(runs)["b_best"].value == 2


def test_a_ratio_never_spans_two_machines():
    runs = [run("a_best", [170, 20]), run("a_amdllm", [80, 5], machine="two")]
    assert "different machines" in str(all_ratios(runs)["a_best"])
    assert all_ratios([run("a_amdllm", [80, 10]), *runs])["a_best"].value == 2


@pytest.mark.parametrize("difference", [{"tokens": 999}, {"reward": 0.4}])
def test_runs_that_did_different_work_give_no_ratio(difference):
    ratios = all_ratios([run("a_best", [170, 20]), run("a_amdllm", [80, 5], **difference)])
    assert "differ" in str(ratios["a_best"])


def test_starts_are_compared_only_with_the_same_state_of_caches():
    cold = [run("a_best", [180]), run("a_amdllm", [120])]
    assert str(all_ratios([*cold, run("a_amdllm", [50], caches="warm")])["startup"]) == "not measured"
    ratios = all_ratios([*cold, run("a_amdllm", [50], caches="warm"), run("a_best", [150], caches="warm")])
    assert (ratios["startup"].value, ratios["startup_cold"].value) == (3, 1.5)


@pytest.mark.parametrize(
    ("loop_ms", "drift", "is_unfair"), [(1.0, 2, True), (4.0, 0.5, True), (2.0, 1, False), (None, None, False)]
)
def test_a_ratio_is_marked_if_the_cores_changed_speed(loop_ms, drift, is_unfair, capsys):
    runs = [run("a_best", [170, 20], loop_ms=2.0), run("a_amdllm", [80, 5], loop_ms=loop_ms)]
    ratios = all_ratios(runs)
    print_report(runs, ratios)
    assert ratios["a_best"].drift == ratios["startup_cold"].drift == drift
    assert capsys.readouterr().out.count("Unfair") == 2 * is_unfair


def test_the_journal_survives_a_cut_line_and_being_joined_with_itself(tmp_path):
    file, written = tmp_path / "journal.jsonl", run("a_best", [170, 20])
    journal.append(file, replace(written, steps=[]), written.steps[0])
    file.write_text(file.read_text() * 2 + '{"began": "0')
    journal.append(file, replace(written, steps=[]), written.steps[1])
    assert journal.read(file) == [written]


def test_results_hold_only_what_was_measured(tmp_path):
    file = tmp_path / "step.json"
    write_results(file, all_ratios([run("a_best", [170, 20])]))
    assert not file.exists()
    write_results(file, all_ratios([run("a_published", [170, 30]), run("a_amdllm", [85, 10])]))
    results = json.loads(file.read_text())
    assert (results["hardware"], results["command"]) == ("GPU one", "command")
    assert {name: value for name, value in results["ratios"].items() if value} == {"a_published": 3, "startup_cold": 2}
    assert results["ratios"]["a_best"] is results["ratios"]["moe_best"] is None


def test_the_report_puts_the_estimate_beside_the_peak(capsys):
    estimate = {"phases_gib": {"generate": {"total": 40.0}, "update": {"total": 55.0}}}
    runs = [replace(run("a_amdllm", [85, 10]), estimate=estimate)]
    print_report(runs, all_ratios(runs))
    assert "estimated 55.0 GiB in 'update', measured 50.0, +10.0%" in capsys.readouterr().out
