"""The A/B on a real Ray cluster, with a stand-in for vLLM's engine."""

import io
import json
import re

import pytest
from rich.console import Console

from amdllm.core.config.compose import compose_job
from amdllm.core.console import show_bar
from amdllm.core.problems import RunFailure
from amdllm.tuned_files.gemm.table import TUNABLEOP
from amdllm.tuning.ab.driver import compare
from amdllm.tuning.ab.summary import print_ab_result
from amdllm.tuning.moe.plan import plan_ab
from amdllm.tuning.run import AbRun
from tests.support.commands import REPOSITORY
from tests.support.experts import write_config
from tests.support.gemm_tables import write_table
from tests.support.isolation import needs_loopback_only
from tests.support.plans import node

pytestmark = [pytest.mark.integration, needs_loopback_only]


@pytest.fixture
def run_ab(cluster, tmp_path):
    (tmp_path / "E=128,N=384,device_name=Made_up.json").write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    nodes = [node(ray_id=cluster.ids[0], ray_gpus=2, gpus=2, versions={"triton": "3.7.0"})]
    path = f"+ray_kwargs.ray_init.runtime_env.env_vars.PYTHONPATH={REPOSITORY}/tests/support/pretend_vllm:{REPOSITORY}"

    shell = {"VLLM_TUNED_CONFIG_FOLDER": str(tmp_path), "VLLM_ROCM_USE_AITER": "1"}

    def run_ab(*argv):
        fixed = [
            f"model={write_config(tmp_path / 'm')}",
            f"tuning_run={tmp_path}",
            f"run.dir={tmp_path}/ab",
            "tune.tp=2",
        ]
        job, console = compose_job([*fixed, path, *argv]), Console(file=io.StringIO(), width=200)
        plan, delivery = plan_ab(job, nodes, shell=shell)
        with AbRun.open(plan) as run, show_bar(console) as bar:
            print_ab_result(console, arms := compare(plan, delivery, run, bar))
        return arms, console.file.getvalue()

    return run_ab


def test_arms_take_turns_and_a_second_start_adds_rounds(run_ab, tmp_path):
    first, shown = run_ab("ab.rounds=2")
    assert re.findall(r"round \d/2: (\w+)", shown) == ["stock", "untuned", "tuned", "tuned", "untuned", "stock"]
    assert "x stock (95%: " in shown and "x untuned (" in shown
    arms, shown = run_ab("ab.rounds=3")
    assert len(re.findall("round 3/3", shown)) == shown.count("round") == 3
    assert all(arms[name]["runs"][:2] == first[name]["runs"] and len(arms[name]["runs"]) == 3 for name in first)
    logs = {name: (tmp_path / f"ab/logs/{name}-3.log").read_text() for name in arms}
    assert "AITER" in logs["stock"] and "default MoE" in logs["untuned"] and "configuration from" in logs["tuned"]


def test_where_the_user_runs_triton_aiter_is_an_arm_of_its_own(run_ab, tmp_path):
    arms, _ = run_ab("ab.rounds=2", "+ray_kwargs.ray_init.runtime_env.env_vars.VLLM_ROCM_USE_AITER_MOE='0'")
    logs = {name: (tmp_path / f"ab/logs/{name}-2.log").read_text() for name in arms}
    assert list(arms) == ["stock", "tuned", "aiter"] and "default MoE" in logs["stock"] and "AITER" in logs["aiter"]


def test_the_stock_rounds_of_format_1_become_the_untuned_arm(run_ab, tmp_path):
    run_ab("ab.rounds=2")
    state, rates = json.loads((file := tmp_path / "ab/run.json").read_text()), {"stock": [1, 2], "tuned": [3, 4]}
    del state["arms_format"]
    file.write_text(json.dumps(state | {"tokens_per_s": rates | {"aiter": [5, 6]}}))
    arms, shown = run_ab("ab.rounds=2")
    assert re.findall(r"round \d/2: (\w+)", shown) == ["stock"] * 2 and arms["untuned"]["runs"] == [1, 2]
    assert json.loads(file.read_text())["tokens_per_s"]["aiter"] == [5, 6]


def test_no_figure_is_given_for_a_file_that_was_not_loaded(run_ab, tmp_path):
    with pytest.raises(RunFailure, match="device_name is Other in the name wanted and Made_up in the file"):
        run_ab("+ab.engine.wants='E=128,N=384,device_name=Other.json'", "+ab.engine.hf_token=hunter2")
    assert not [path for path in (tmp_path / "ab").rglob("*.*") if "hunter2" in path.read_text()]


def test_a_table_of_gemms_is_compared_only_if_its_rows_are_hit(run_ab, tmp_path):
    table = f"tuning_run={write_table(tmp_path / 'dense', TUNABLEOP)}"
    arms, _ = run_ab(table, "ab.rounds=2")
    logs = {name: (tmp_path / f"ab/logs/{name}-2.log").read_text() for name in arms}
    assert (
        list(arms) == ["stock", "tuned"] and "ResultEntry" not in logs["stock"] and "ResultEntry found" in logs["tuned"]
    )
    with pytest.raises(RunFailure, match="None of the 1 shapes"):
        run_ab(table, "+ab.engine.tokens=7", f"run.dir={tmp_path}/missing")
    write_table(tmp_path, TUNABLEOP)
    with pytest.raises(RunFailure, match="does not mention a table of TunableOp's"):
        run_ab(f"run.dir={tmp_path}/both")
