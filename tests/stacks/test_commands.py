"""The other commands on two GPU ranks."""

import json
import subprocess

import pytest
import torch

from amdllm.diagnosis.training import MODELS
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from tests.support.commands import SHELL, command, run
from tests.support.evaluating import demo_run
from tests.support.gpu_engines import LEAN, SMALL_SHARE, engine_options, engine_overrides, serve_overrides
from tests.support.living import living
from tests.support.serving import KEY, starting

pytestmark = pytest.mark.gpu


def test_sft(two_ranks, tmp_path):
    write_tiny_model(tmp_path / "model", WORDS, MODELS["MoE"])
    argv = [
        "+recipe=sft_tiny",
        "platform=auto",
        f"model={tmp_path}/model",
        "fit.args.learning_rate=1e-3",
        *two_ranks.layout,
    ]
    with living(tmp_path / "run", tmp_path, *argv, verb="sft", wrapper=two_ranks.wrapper) as training:
        done = training.end(0)
    first, *_, last = done.series("val/loss")
    assert len(done.workers("trainer")) == 2 and first > 3 and last < 0.8
    assert done.workers("trainer")[0]["path"]["experts"] == "fused" or "is faster here" in done.stdout


def test_evaluate(device):
    options = [f"--engine={option}" for option in (*engine_options(), SMALL_SHARE)]
    on_gpus, on_cpu = (
        json.loads(run("evaluate", demo_run(), "--no-base", "--temperature=0", "--json", *argv).stdout)
        for argv in (options, ["--cpu"])
    )
    assert on_gpus["platform"] != "cpu" and on_gpus["models"][0]["means"] == on_cpu["models"][0]["means"]


def test_serve_with_tensor_parallelism(two_ranks, tmp_path):
    write_tiny_model(tmp_path / "model", WORDS, MODELS["dense"])
    argv = [f"model={tmp_path}/model", "serve.name=mine", "serve.tp=2", "serve.max_replicas=1", "serve.port=0"]
    argv += ["serve.engine.enforce_eager=true"]
    argv += serve_overrides(two_ranks.engine)
    program = [*two_ranks.wrapper, *command("serve", *argv, f"run.dir={tmp_path}/run")]
    with starting(tmp_path / "run", program=program, env=SHELL | {"AMDLLM_API_KEY": KEY}) as server:
        request = {"model": "mine", "prompt": "what colour", "max_tokens": 8, "extra_body": {"ignore_eos": True}}
        assert server.connect().client.completions.create(**request).usage.completion_tokens == 8


def test_doctor_deep(two_ranks, tmp_path):
    argv = command("doctor", "--json", "--deep", *LEAN, *engine_overrides(options=two_ranks.engine))
    result = subprocess.run([*two_ranks.wrapper, *argv], env=SHELL, cwd=tmp_path, capture_output=True, text=True)
    checks = {check["name"]: check for check in json.loads(result.stdout[result.stdout.index("{") :])["checks"]}
    assert result.returncode == 0, result.stderr
    assert f"over {max(torch.cuda.device_count(), 2)} GPU ranks" in checks["all-reduce"]["found"]
    assert "fails its check" not in result.stderr and "reward" in checks["MoE training"]["found"], result.stderr
