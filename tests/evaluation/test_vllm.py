"""The real vLLM engine over a stand-in for its worker, on a node that the test describes. No GPU is used.

AMDLLM_VLLM_PATH names another vLLM than the one in .venv-vllm.
"""

import re
import shutil
from dataclasses import replace

import psutil
import pytest
from PIL import Image

from amdllm.core.problems import RunFailure
from amdllm.evaluation.engines import Generation, open_engine
from amdllm.evaluation.vllm_process import SamplingRequest
from tests.support.evaluating import demo_run, planned
from tests.support.plans import node
from tests.support.serving import needs_vllm, weightless_env

pytestmark = [pytest.mark.long, needs_vllm]
TOKEN = 5  # The stand-in's only token.


@pytest.fixture
def respond(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", weightless_env(tmp_path)["PYTHONPATH"])
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))

    def run(*argv, folder=None):
        plan = planned(demo_run(), "--no-base", *argv, on=node("cuda", gpus=2, versions={"transformers": "5.10"}))
        [model], earlier = plan.models.values(), psutil.Process().children(recursive=True)
        requests = [
            SamplingRequest(model.prompts[example.key], seed, plan.sampling.max_tokens, group)
            for group, example in enumerate(plan.examples)
            for seed in plan.sampling.seeds(example)
        ]
        try:
            model = replace(model, folder=folder or model.folder)
            context = max(len(request.prompt) + request.max_tokens for request in requests)
            with open_engine(model, plan.sampling, plan.machine, len(requests), context) as generate:
                return generate(requests, run.counts.append)
        finally:
            assert set(psutil.Process().children(recursive=True)) <= set(earlier)

    run.counts = []
    return run


def test_two_engines_share_the_examples_and_leave_no_process(respond, capfd, monkeypatch):
    monkeypatch.setenv("WEIGHTLESS_STEP_S", "0.5")
    assert respond("--samples=80", "--engine=max_num_seqs=40") == [Generation([TOKEN] * 3, is_truncated=True)] * 320
    log = "".join(capfd.readouterr())
    assert "has the mask '0'" in log and "has the mask '1'" in log and any(0 < count < 320 for count in respond.counts)
    assert len(set(re.findall(r"has the rendezvous (file:\S+|tcp://127.0.0.1:2\d{4}\b)", log))) == 2


def test_two_ranks_stop_at_the_models_own_last_token(respond, capfd, tmp_path):
    folder = shutil.copytree(demo_run() / "model", tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [1, {TOKEN}]}}')
    assert respond("--tp=2", "--temperature=0", folder=str(folder)) == [Generation([TOKEN], is_truncated=False)] * 4
    assert "".join(capfd.readouterr()).count("has the mask '0,1'") == 2


def test_an_image_takes_as_many_tokens_in_vllm_as_the_plan_counted(monkeypatch, tmp_path):
    pytest.importorskip("qwen_vl_utils")
    seeing = pytest.importorskip("tests.support.seeing")
    monkeypatch.setenv("PYTHONPATH", weightless_env(tmp_path)["PYTHONPATH"])
    seeing.write_seeing_model(tmp_path / "model", "qwen3_vl")
    data = seeing.write_colour_rows(tmp_path / "rows.jsonl", 1, seed=0)
    Image.new("RGBA", (150, 70)).save(tmp_path / "rows-0.png")
    machine = node("cuda", gpus=1, versions={"transformers": "5.10"})
    plan = planned(tmp_path / "model", f"--data={data}", "--scorer=exact", "--temperature=0", on=machine)
    [model], [example] = plan.models.values(), plan.examples
    with open_engine(model, plan.sampling, plan.machine, 1, plan.max_prompt_tokens + 4) as generate:
        [response] = generate([SamplingRequest(model.prompts[example.key], 0, 99, 0, example.images)], lambda _: None)
    assert response == Generation([TOKEN] * 4, is_truncated=True)


def test_what_vllm_refuses_is_the_cause_of_the_failure(respond):
    with pytest.raises(RunFailure, match=r"vLLM failed on .*max_model_length"):
        respond("--engine=max_model_length=5")
