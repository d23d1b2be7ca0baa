"""Current model families learn on the card through vLLM."""

import json
from statistics import fmean

import pytest

from amdllm.diagnosis.training import DENSE
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from tests.support.commands import run, train
from tests.support.gpu_engines import LEAN, SMALL_SHARE, engine_options, engine_overrides
from tests.support.models import WINDOWS
from tests.support.plans import spelt_out

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
JOB = """
    +recipe=grpo_tiny platform=auto trainer.n_gpus_per_node=1 rollout.enforce_eager=true actor.optim.lr=5e-4
    trainer.val_before_train=false trainer.test_freq=-1 trainer.total_training_steps=20 recovery.restarts=0
"""
WITHOUT_THE_PROMPT = 0.25  # The most reward that a policy can get if it ignores its prompt.


def learn(folder, *argv):
    done = train(folder / "run", *spelt_out(JOB), *LEAN, *engine_overrides(), f"model={folder}/model", *argv)
    assert done.first_and_last_reward()[1] > 2 * WITHOUT_THE_PROMPT
    assert max(done.series("training/rollout_logprob_gap")) < 0.1 and "failed its check" not in done.stdout
    path = done.workers("trainer")[0]["engines"]["policy"]["path"]
    assert path["head"] == "fused" and path["attention"].startswith("packed")


def test_gemma(tmp_path):
    write_tiny_model(tmp_path / "model", WORDS, DENSE | WINDOWS | {"model_type": "gemma3_text"})
    learn(tmp_path)


def test_qwen3_5(tmp_path):
    pytest.importorskip("tests.support.seeing").write_seeing_model(tmp_path / "model", "qwen3_5")
    learn(tmp_path)


def test_qwen3_vl_on_a_task_that_needs_the_image(tmp_path):
    seeing = pytest.importorskip("tests.support.seeing")
    seeing.write_seeing_model(tmp_path / "model", "qwen3_vl")
    rows = [seeing.write_colour_rows(tmp_path / f"{name}.jsonl", 64, seed) for seed, name in enumerate(("a", "b"))]
    learn(tmp_path, f"data.train_files={rows[0]}", f"data.val_files={rows[1]}")
    engine = [f"--engine={option}" for option in (SMALL_SHARE, *engine_options(), "enforce_eager=true")]
    done = run("evaluate", tmp_path / "run", "--no-base", "--temperature=0", f"--out={tmp_path}/scored.jsonl", *engine)
    assert done.returncode == 0, done.stderr
    scores = [json.loads(line)["score"] for line in (tmp_path / "scored.jsonl").read_text().splitlines()]
    assert len(scores) == 64 and fmean(scores) > 2 * WITHOUT_THE_PROMPT
