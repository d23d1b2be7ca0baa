"""SGLang as the rollout, where it is installed."""

import pytest

from amdllm.diagnosis.training import MODELS
from amdllm.models.tiny import write_tiny_model
from amdllm.models.tiny_config import WORDS
from tests.support.commands import run, train
from tests.support.gpu_engines import LEAN, ROLLOUT
from tests.support.plans import spelt_out

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
# The first two are what ROCm runs.
OPTIONS = "attention_backend=triton sampling_backend=pytorch log_level=info max_total_tokens=16384"


def test_learning_through_sglang_with_an_exported_tuned_file(tmp_path):
    pytest.importorskip("sglang")
    write_tiny_model(model := tmp_path / "model", WORDS, MODELS["MoE"])
    tuning = run("tune", f"model={model}", "tune.batch_sizes=[128]", "tune.trials=2", f"run.dir={tmp_path}/tuned")
    assert tuning.returncode == 0, tuning.stderr

    argv = spelt_out(f"""
        +recipe=grpo_tiny +mode=sglang platform=auto model={model} actor.optim.lr=5e-4 recovery.restarts=0
        trainer.val_before_train=false rollout.enforce_eager=true rollout.gpu_memory_utilization=0.7
        trainer.total_training_steps=12 trainer.test_freq=-1
    """)
    argv += [f"+{ROLLOUT}.engine_kwargs.sglang.{option}" for option in OPTIONS.split()]
    done = train(tmp_path / "run", *argv, *LEAN, env={"SGLANG_MOE_CONFIG_DIR": f"{tmp_path}/tuned/sglang"})
    first, last = done.first_and_last_reward()
    assert last > first + 0.15 and max(done.series("training/rollout_logprob_gap")) < 0.1
    proof = run("verify", done.folder / "logs/train.log", "--folder", tmp_path / "tuned")
    assert proof.returncode == 0, proof.stdout
