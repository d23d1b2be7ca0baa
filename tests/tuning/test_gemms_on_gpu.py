"""TunableOp on the card, from a log of shapes to the proof that its table is hit. Each step is a process of its own."""

import json
import subprocess
import sys

import pytest

from amdllm.diagnosis.training import MODELS
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from amdllm.tuned_files.gemm.table import EVERY_LOOKUP, TUNABLEOP, VERBOSITY, variables_for
from tests.support.commands import SHELL, run
from tests.support.gpu_engines import serve_overrides
from tests.support.serving import KEY, starting

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]

# Tokens, output features, input features, bias and calls. The last takes the least time, so it is not tuned.
LAYERS = [(2048, 1024, 2048, False, 4), (64, 3072, 2048, True, 3), (16, 2048, 1024, False, 2), (8, 256, 256, False, 1)]
WORKLOAD = f"""
import torch
draw = lambda *size: torch.randn(*size, dtype=torch.bfloat16, device="cuda")
for tokens, n, k, bias, calls in {LAYERS}:
    for _ in range(calls):
        torch.nn.functional.linear(draw(tokens, k), draw(n, k), draw(n) if bias else None)
torch.cuda.synchronize()
"""


def work(log, table_folder):
    env = SHELL | variables_for(TUNABLEOP, table_folder) | {VERBOSITY: EVERY_LOOKUP}
    with log.open("w") as file:
        subprocess.run([sys.executable, "-c", WORKLOAD], env=env, stderr=file, check=True)
    return log


def test_logged_shapes_are_tuned_and_a_fresh_process_hits_the_table(tmp_path):
    folder = tmp_path / "run"
    before = work(tmp_path / "before.log", folder / "gemms")
    shapes = json.loads(run("shapes", before, "--json").stdout)
    assert [tuple(shape[name] for name in ("tokens", "n", "k", "bias", "calls")) for shape in shapes] == LAYERS

    argv = [f"tune.gemms={before}", "tune.top=3", f"run.dir={folder}", "output=json"]
    result = run("tune", *argv, env={"VLLM_ROCM_USE_AITER": "0", "VLLM_ROCM_USE_SKINNY_GEMM": "0"})
    assert result.returncode == 0, result.stderr + (folder / "logs/tune.log").read_text()[-3000:]
    print(result.stderr)
    entries = json.loads(result.stdout)["gemms"]["shapes"]
    assert len(entries) == 3 and all(entry["outcome"] in ("tuned", "kept default") for entry in entries), entries

    proof = run("verify", work(tmp_path / "after.log", folder / "gemms"), "--folder", folder, "--json")
    assert proof.returncode == 0 and json.loads(proof.stdout)["gemm_shapes"] == {"hit": 3, "missed": 1}, proof.stdout
    assert run("verify", before, "--folder", folder).returncode == 1


def test_a_real_vllm_logs_its_shapes_and_then_hits_their_table(tmp_path):
    write_tiny_model(tmp_path / "model", WORDS, MODELS["dense"])

    def serve(name, *argv):
        argv = [f"model={tmp_path}/model", "serve.name=mine", "serve.max_replicas=1", "log_shapes=true", *argv]
        with starting(tmp_path / name, *argv, *serve_overrides(), env=SHELL | {"AMDLLM_API_KEY": KEY}) as server:
            server.connect().client.completions.create(model="mine", prompt="what colour is grass", max_tokens=4)
            server.process.terminate()
            server.ends_with(0)
        return tmp_path / name

    logged = serve("logged")
    assert {(1024, 256), (256, 512)} <= {
        (each["n"], each["k"]) for each in json.loads(run("shapes", logged, "--json").stdout)
    }
    result = run("tune", f"tune.gemms={logged}", "tune.top=8", "tune.graph_sizes=[]", f"run.dir={tmp_path}/tuned")
    assert result.returncode == 0, result.stderr
    logs = serve("served", f"tuning_run={tmp_path}/tuned").glob("logs/*.log")
    proof = json.loads(run("verify", *logs, "--folder", tmp_path / "tuned", "--json").stdout)
    assert proof["proven"] and proof["gemm_shapes"]["hit"] == 8, proof
