"""A run folder with shards that real FSDP ranks saved. tests/end_to_end exports a run of verl's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from amdllm.core.cli import Output
from amdllm.core.files import MANIFEST
from amdllm.core.problems import Refusal, RunFailure
from amdllm.core.runs.checkpoints import Checkpoint
from amdllm.export import export
from tests.support import commands
from tests.support.commands import SHELL
from tests.support.json_server import json_server
from tests.support.models import write_random_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    write_random_model(folder / "model", "qwen3_moe", tie_word_embeddings=True, vocab_size=301)
    command = [sys.executable, Path(__file__).with_name("save_shards.py"), folder / "model", folder]
    subprocess.run(command, env=SHELL | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, check=True)
    return folder


@pytest.fixture
def run(saved, tmp_path):
    """It was stopped in step 5. The checkpoint of step 2 has an adapter, and that of step 4 has none."""
    folder = tmp_path / "my run"
    for step, kind in [(2, "lora"), (4, "plain")]:
        actor = (checkpoint := Checkpoint.of_step(folder / "checkpoints", step)).path / "actor"
        shutil.copytree(saved / kind, actor)
        shutil.copytree(saved / "model", actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
        (actor / "fsdp_config.json").write_text('{"world_size": 4}')
        checkpoint.mark_complete()
    config = {"algorithm": {"adv_estimator": "gae"}, "actor_rollout_ref": {"rollout": {"dtype": "bfloat16"}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "environment.json").write_text('{"platform": "cpu", "nodes": []}')
    (folder / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "critic/score/mean": {n}}}\n' for n in range(1, 6)))
    set_state(folder, status="interrupted", step=5)
    return folder


def set_state(folder, **state):
    (folder / "run.json").write_text(json.dumps({"format": 1, "kind": "train", "model": "Qwen/Qwen3-30B-A3B"} | state))


def exported(run, *argv):
    export([str(run), *argv], Output(as_json=False))
    return run / "export", json.loads((run / "export/export.json").read_text())


def refused(run, *argv):
    with pytest.raises(Refusal) as caught:
        export([str(run), *argv], Output(as_json=False))
    return str(caught.value)


@pytest.mark.parametrize(("argv", "dtype"), [([], "bfloat16"), (["--dtype", "float32"], "float32")])
@pytest.mark.integration
def test_the_newest_checkpoint_is_merged_exactly_in_the_rollouts_precision_or_another(run, saved, argv, dtype):
    out, record = exported(run, *argv)
    weights, original = load_file(out / "model/model.safetensors"), load_file(saved / "model/model.safetensors")
    assert (record["format"], record["step"], record["dtype"]) == (1, 4, dtype) and weights.keys() == original.keys()
    assert all(weights[name].dtype == getattr(torch, dtype) for name in weights)
    assert all(torch.equal(weights[name], tensor.to(weights[name].dtype)) for name, tensor in original.items())
    assert AutoModelForCausalLM.from_pretrained(out / "model").dtype == getattr(torch, dtype)
    assert AutoTokenizer.from_pretrained(out / "model").chat_template
    assert len({path.stat().st_mode for path in (out / "model").iterdir()}) == 1


def test_an_adapter_is_folded_in(run, saved):
    out, _ = exported(run, "--step", "2", "--dtype", "float32")
    logits = AutoModelForCausalLM.from_pretrained(out / "model")(torch.tensor([[5, 6, 7]])).logits
    assert torch.allclose(logits, torch.load(saved / "lora_logits.pt"), atol=1e-4)
    assert not torch.allclose(
        logits, AutoModelForCausalLM.from_pretrained(saved / "model")(torch.tensor([[5, 6, 7]])).logits, atol=0.01
    )


def test_a_finished_model_is_taken_and_one_that_later_training_has_passed_is_not(run, saved):
    shutil.copytree(saved / "model", run / "model")
    assert exported(run)[1]["step"] == 4
    set_state(run, status="finished", step=5)
    assert exported(run, "--force")[1]["source"] == str(run / "model")
    out, record = exported(run, "--force", "--dtype", "float16")
    assert record["step"] == 5 and AutoModelForCausalLM.from_pretrained(out / "model").dtype == torch.float16


def test_a_damaged_checkpoint_is_skipped_with_a_warning_or_refused_if_it_was_named(run, capfd):
    (run / "checkpoints/global_step_4/actor/model_world_size_4_rank_3.pt").write_bytes(b"cut")
    assert "rank_3.pt has 3 of its" in (message := refused(run, "--step", "4")) and "fix: --step 2" in message
    assert exported(run)[1]["step"] == 2 and "global_step_4 is skipped" in capfd.readouterr().out


def test_the_card_has_the_hubs_header_and_the_figures_up_to_its_step(run):
    card = ModelCard.load(exported(run)[0] / "model/README.md")
    assert card.data.base_model == "Qwen/Qwen3-30B-A3B" and "ppo" in card.data.tags
    assert "4 steps of PPO" in card.text and "| 1.500 (steps 1 to 2) | 3.500 (steps 3 to 4) |" in card.text
    set_state(run, model="/home/someone/base", step=5)
    assert "someone" not in (exported(run, "--force")[0] / "model/README.md").read_text()


def test_triton_and_rag_are_pointed_at_the_model_and_the_endpoint(run):
    out, _ = exported(run, "--tp", "2", "--url", "https://gpu-1/v1/")
    engine = json.loads((out / "triton/my-run/1/model.json").read_text())
    assert (engine["model"], engine["tensor_parallel_size"]) == (str(out / "model"), 2)
    assert 'backend: "vllm"' in (out / "triton/my-run/config.pbtxt").read_text()
    shown = ". ./rocm-rag.env; echo $ROCM_RAG_LLM_API_BASE_URL:$ROCM_RAG_LLM_API_PORT/v1 $ROCM_RAG_LLM_MODEL"
    assert subprocess.check_output(["sh", "-c", shown], cwd=out) == b"https://gpu-1:443/v1 my-run\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--step 3", "fix: --step 4|2"),
        ("--name a/b", "fix: --name a-b"),
        ("--url gpu-1:8000", "--url http://HOST:8000"),
        ("--url http://gpu-1/llm/v1", "--url http://HOST:8000"),
        ("--tp 0", "--tp 1 or more"),
        ("--dtype fp8", "bfloat16"),
    ],
)
def test_a_bad_flag_is_refused_with_its_fix(run, argv, message):
    assert message in refused(run, *argv.split()) and not (run / "export").exists()


def test_a_finished_model_is_exported_without_torch(run, saved):
    shutil.copytree(saved / "model", run / "model")
    set_state(run, status="finished", step=5)
    result = commands.run("export", run, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "jinja2" in imported and not imported & {"torch", "transformers"}


def test_a_folder_that_is_no_training_run_is_refused(run):
    assert "not a run folder" in refused(run / "checkpoints")
    for change, message in [({"kind": "tune"}, "trains no model"), ({"format": 2}, "upgrade amdllm")]:
        set_state(run, **change)
        assert message in refused(run)
    (run / "run.json").write_text("[")
    assert "cannot be read" in refused(run)


def test_nothing_of_the_users_is_lost(run, monkeypatch):
    assert "which no export wrote" in refused(run, "--force", "--out", str(run))
    (card := exported(run)[0] / "model/README.md").write_text("mine")
    assert "--force" in refused(run)
    monkeypatch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_text("full"))
    with pytest.raises(RunFailure, match="No space left"):
        exported(run, "--force")
    assert card.read_text() == "mine" and not list(run.rglob(".export*"))


def test_force_replaces_only_what_an_export_wrote(run):
    out, _ = exported(run)
    mine = {"notes.txt": "a", "model/evals/gsm8k.json": "b", "triton/my-run/2/model.json": "c", "model/README.md": "d"}
    for name, text in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(text)
    assert exported(run, "--force", "--name", "other", "--step", "2")[1]["step"] == 2
    mine["model/README.md.yours"] = mine.pop("model/README.md")
    assert {name: (out / name).read_text() for name in mine} == mine
    assert not (out / "triton/my-run/1").exists() and (out / "triton/other/1/model.json").exists()


def test_an_export_of_format_1_is_replaced_without_its_old_shards_and_with_the_users_files(run):
    out, _ = exported(run)
    (out / MANIFEST).unlink()
    for name in ("model-00001-of-00002.safetensors", "notes.txt"):
        (out / "model" / name).write_text("earlier")
    exported(run, "--force")
    assert [path.name for path in out.glob("model/*") if path.stat().st_size == len("earlier")] == ["notes.txt"]


def test_the_current_folder_is_written_into_and_not_replaced(run, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for argv in ([], ["--force"]):
        export([str(run), "--out", ".", *argv], Output(as_json=False))
        assert Path.cwd() == here and Path("model/model.safetensors").exists()


def with_lora_rank(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["actor_rollout_ref"]["model"] = {"lora_rank": 4}
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def test_the_adapter_alone_gives_peft_the_merged_model(run, saved):
    assert "trained no LoRA adapter" in refused(run, "--adapter")
    with_lora_rank(run)
    out, _ = exported(run, "--step", "2", "--dtype", "float32")
    merged, tokens = AutoModelForCausalLM.from_pretrained(out / "model"), torch.arange(9)[None]
    exported(run, "--step", "2", "--dtype", "float32", "--adapter", "--force")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved / "model"), out / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=1e-4)
    assert not (out / "model").exists() and ModelCard.load(out / "adapter/README.md").data.library_name == "peft"


@pytest.mark.integration
@pytest.mark.parametrize("is_private", [True, False])
def test_a_push_uploads_only_the_exports_files_and_never_to_a_public_repository_unasked(run, is_private):
    requests = {}

    def hub(path, body, headers):
        requests[action := path.split("?")[0].removeprefix("/api/").removeprefix("models/me/mine")] = body
        files = (
            [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in body["files"]]
            if "preupload" in action
            else []
        )
        return 200 if headers["Authorization"] == "Bearer made-up" else 401, {
            "repos/create": {"url": f"{url}/me/mine"},
            "": {"id": "me/mine", "private": is_private},
            "/preupload/main": {"files": files},
            "/tree/main": [],
            "/commit/main": {"commitUrl": f"{url}/me/mine/commit/1", "commitOid": "1"},
        }.get(action, {})

    out, _ = exported(run)
    (out / "model/notes.txt").write_text("mine")
    with json_server(hub) as url:
        env = {"HF_ENDPOINT": url, "HF_TOKEN": "made-up", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        done = commands.run("export", run, "--force", "--push", "me/mine", "--json", env=env)
    if not is_private:
        assert done.returncode == 2 and "--public" in done.stderr and "/commit/main" not in requests
        return
    assert json.loads(done.stdout)["pushed"] == f"{url}/me/mine/commit/1", done.stderr
    assert requests["repos/create"].get("private") or requests["repos/create"]["visibility"] == "private"
    sent = {line["value"].get("path") for line in map(json.loads, requests["/commit/main"].splitlines())}
    assert {"README.md", "config.json", "model.safetensors"} <= sent and "notes.txt" not in sent
