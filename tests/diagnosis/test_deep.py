"""`doctor --deep`. Here the trainings run on a CPU, and the kernels in Triton's interpreter."""

import json
from pathlib import Path

import pytest

from amdllm.diagnosis import kernels
from amdllm.diagnosis.kernels import Outcome, check_outcomes
from amdllm.kernels import contenders, layers
from tests.support.commands import run

TOKEN = "made-up-for-this-test-4711"


def deep(folder, *overrides):
    result = run(
        "doctor", "--json", "--deep", *overrides, cwd=folder, env={"WANDB_API_KEY": TOKEN, "NCCL_DEBUG": "WARN"}
    )
    document = json.loads(result.stdout)
    report = Path(document["report"]).read_text()
    assert "NCCL_DEBUG: WARN" in report and TOKEN not in report and result.returncode == (not document["healthy"])
    return {check["name"]: check for check in document["checks"]}, report


@pytest.mark.long
def test_both_models_learn_and_the_report_says_how(tmp_path):
    checks, report = deep(tmp_path)
    assert checks["dense training"]["status"] == checks["MoE training"]["status"] == "ok", report
    assert checks["kernels"]["status"] == "skipped"
    assert checks["MoE training"]["found"] in report and "attention: packed" in report and "The end of" not in report


@pytest.mark.integration
@pytest.mark.long
def test_a_training_that_is_refused_is_an_error_with_its_fix_and_its_output(tmp_path):
    checks, report = deep(tmp_path, "data.train_batch_size=64")
    (problem,) = checks["MoE training"]["problems"]
    assert problem["fix"] == "data.train_batch_size=32" and "The end of MoE.out" in report


def test_a_wrong_kernel_is_named_and_the_rest_are_timed(monkeypatch):
    monkeypatch.setattr(contenders, "LAYER_ELEMENTS", 2**13)
    assert list(kernels.KernelTester().test("rotary", "cpu").seconds) == ["fused", "PyTorch"]
    monkeypatch.setattr(layers, "rotary", lambda heads, cos, sin: layers.reference_rotary(heads, cos, -sin))
    check = check_outcomes("rotary", ["here"], [kernels.KernelTester().test("rotary", "cpu")])
    assert check.status == "warning" and "fused fails its check" in str(check) and check.found.startswith("PyTorch ")


def test_a_slow_gpu_and_a_crash_are_named():
    usual, slow = Outcome({"fused": 0.001, "PyTorch": 0.004}), Outcome({"fused": 0.002, "PyTorch": 0.004})
    check = check_outcomes("head", ["a", "b"], [usual, slow])
    assert check.found == "fused 2.00 ms, PyTorch 4.00 ms, on 2 GPUs"
    assert [problem.message for problem in check.problems] == ["A GPU on b takes 2.00 ms, and the fastest 1.00 ms."]
    crashed = check_outcomes("head", ["a", "b"], [usual, Outcome(crash="its process died")])
    assert crashed.status == "error" and "On b, the check of head did not finish" in str(crashed)
