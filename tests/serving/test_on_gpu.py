"""The vLLM path on the card, with a tiny MoE of real weights and a tuned file for it."""

import json
import subprocess
import sys

import openai
import pytest

from amdllm.models.tiny_config import WORDS
from tests.support.commands import SHELL
from tests.support.gpu_engines import serve_overrides
from tests.support.models import write_random_model
from tests.support.serving import KEY, are_gone, starting

pytestmark = pytest.mark.gpu
TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
FILE_NAME = """
from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name
print(get_config_file_name(4, 128, None))
"""
CHAT = {"model": "mine", "messages": [{"role": "user", "content": "what colour is grass"}], "temperature": 0}
CHAT |= {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("gpu")
    sizes = {"vocab_size": len(WORDS) + 3, "head_dim": 64, "moe_intermediate_size": 128}
    write_random_model(scratch / "model", "qwen3_moe", **sizes, max_position_embeddings=32768)
    name = subprocess.check_output([sys.executable, "-c", FILE_NAME], env=SHELL, text=True).splitlines()[-1]
    (scratch / name).write_text(json.dumps({"1": TILE}))
    argv = [f"model={scratch / 'model'}", f"tuning_run={scratch}", "serve.name=mine", "serve.max_replicas=1"]
    argv += ["serve.engine.enforce_eager=true", "serve.engine.dtype=bfloat16", *serve_overrides()]
    with starting(scratch / "run", *argv, env=SHELL | {"AMDLLM_API_KEY": KEY}) as server:
        yield server.connect()


def test_vllm_gives_the_same_response_streamed_or_not(server):
    whole = server.client.chat.completions.create(**CHAT, max_tokens=12)
    chunks = server.client.chat.completions.create(**CHAT, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content != ""
    assert whole.usage.completion_tokens == 12 and server.json("run.json")["engine"]["kind"] == "vllm"


def test_the_tuned_file_is_proven_to_be_loaded(server):
    assert len(server.json("run.json")["tuned_files"]["loaded"]) == 1, server.shown


def test_an_overlong_prompt_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="32768"):
        server.client.completions.create(model="mine", prompt=[5] * 40_000)


def test_vllm_stops_when_the_client_disconnects(server):
    with server.unread(prompt="sky", max_tokens=30_000, ignore_eos=True):
        server.until(lambda: server.metric("vllm:num_requests_running") == 1)
    server.until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") < 30_000


def test_a_killed_replica_gives_up_its_gpu_and_is_replaced(server):
    [replica] = server.replicas()
    engine = replica.children(recursive=True)
    replica.kill()
    assert are_gone(engine) and server.client.chat.completions.create(**CHAT, max_tokens=2).usage.completion_tokens == 2
    server.process.terminate()
    server.ends_with(0)
