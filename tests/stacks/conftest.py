"""Two GPU ranks for each test, and the record of the outcomes in benchmarks/results/stacks.json."""

import json
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from amdllm.core.config.workarounds import version_is_in
from tests.docker.dockerfiles import STACKS
from tests.support.commands import REPOSITORY
from tests.support.gpu_engines import engine_options
from tests.support.inputs import scratch

RESULTS = REPOSITORY / "benchmarks/results/stacks.json"


@dataclass(frozen=True)
class TwoRanks:
    wrapper: list  # Put in front of a command.
    layout: list  # The overrides that ask for the two ranks.
    engine: list  # vLLM's options, as NAME=VALUE.
    hardware: str


def find_two_ranks():
    name, engine = torch.cuda.get_device_name(), engine_options()
    if torch.cuda.device_count() > 1:
        return TwoRanks([], ["trainer.nnodes=1", "trainer.n_gpus_per_node=2"], engine, f"2 x {name}")
    wrapper = [sys.executable, str(Path(__file__).with_name("one_card.py"))]
    layout, engine = ["trainer.nnodes=2", "trainer.n_gpus_per_node=1"], [*engine, "disable_custom_all_reduce=true"]
    return TwoRanks(wrapper, layout, engine, f"two ranks on one {name}")


@pytest.fixture
def two_ranks(device):
    return find_two_ranks()


def installed_stack():
    for stack, pins in STACKS.items():
        wanted = {"verl": pins["VERL_VERSION"], "vllm": pins["VLLM_TAG"].removeprefix("v")}
        if all(version_is_in(version(package), f"=={pin}") for package, pin in wanted.items()):
            return stack
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    has_outcome = report.failed or (report.when == "call" and report.passed)
    if has_outcome and torch.cuda.is_available() and (stack := installed_stack()):
        all_gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        hardware = find_two_ranks().hardware if "two_ranks" in item.fixturenames else all_gpus
        case = {"stack": stack, "case": item.name.removeprefix("test_"), "hardware": hardware}
        with FileLock(scratch().parent / "amdllm-stacks.lock"):
            rows = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
            rows = [row for row in rows if not case.items() <= row.items()] + [case | {"passed": report.passed}]
            RESULTS.write_text(json.dumps(sorted(rows, key=lambda row: [*row.values()]), indent=1) + "\n")
    return report
