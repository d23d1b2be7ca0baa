"""The tiles of a tuning run in vLLM's real worker."""

import os
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from amdllm.kernels.choice import Chooser
from amdllm.kernels.contenders import Sizes
from amdllm.kernels.experts import architecture_of
from amdllm.kernels.paged_attention import AttentionTile, Schedule
from amdllm.kernels.paged_cases import Load
from amdllm.rl.fast.decoding.settings import Decoding
from amdllm.tuned_files.attention import AttentionShape, AttentionTiles
from amdllm.tuned_files.proof import prove, read_logs
from tests.support.attention_tiles import ATTENTION_TILE, write_attention_tiles
from tests.support.models import write_random_model

SHAPE = AttentionShape(heads=4, kv_heads=2, head_size=64)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACK_END = "TRITON_ATTN" if torch.cuda.is_available() and not torch.version.hip else "ROCM_ATTN"
TUNED = "amdllm with a tuned tile"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiles = {4: {1: ATTENTION_TILE}, 512: {1: ATTENTION_TILE | {"BLOCK_SIZE_K": 32}}}
    return write_attention_tiles(tmp_path_factory.mktemp("tuned"), SHAPE, architecture_of(DEVICE), tiles)


@pytest.fixture(scope="module")
def model(folder):
    sizes = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    return write_random_model(folder / "model", "llama", **sizes, vocab_size=32, max_position_embeddings=64)


@pytest.fixture(scope="module")
def engine(model, folder, start_engine):
    options = {"skip_tokenizer_init": True, "dtype": "float32", "kv_cache_memory_bytes": 2**20, "max_num_seqs": 4}
    with mock.patch.dict(os.environ, AttentionTiles.find(folder).as_variable()), ExitStack() as running:
        with mock.patch.object(Chooser, "is_faster", return_value=True):
            started = running.enter_context(start_engine(folder / "model", 32, attention_backend=BACK_END, **options))
        yield started


def test_the_nearest_tuned_tile_generates_the_policys_response(engine, model):
    (path,) = engine.llm.collective_rpc("describe_decoding")
    assert [each for each in path["attention"] if TUNED in each] == [f"{TUNED} for 4 requests of 1 tokens"]
    engine.draft(lambda requests: 0, steps=1)
    with mock.patch.object(Schedule, "of", wraps=Schedule.of) as schedule:
        (response,) = engine.generate([list(range(2, 22))], temperature=0, max_tokens=4)
    logits = model(torch.tensor([[*range(2, 22), *response.token_ids]])).logits
    assert response.token_ids == logits[0, 19:-1].argmax(-1).tolist()
    if DEVICE.type == "cpu":  # A graph's replay makes no schedule from Python.
        assert {call.args[3] for call in schedule.call_args_list} == {AttentionTile.of(ATTENTION_TILE)}


@pytest.fixture
def choose_again(engine, monkeypatch):
    """Repeats the worker's choice for 8, 64 and 70 requests of one token, with the given seconds for each contender."""
    from amdllm.rl.fast.decoding import attention

    def choose(seconds):
        (runner,) = engine.llm.collective_rpc(lambda worker: worker.model_runner)
        chooser = Chooser(Sizes.of(runner.model_config.hf_config, runner.dtype, runner.device), is_timed=True)
        chooser._slowest_ranks_times = lambda _, contenders: {each.name: seconds[each.name] for each in contenders}
        monkeypatch.setattr(runner, "max_num_reqs", 70)
        # vLLM's own attention is the reference again, and the engine keeps its first choice.
        monkeypatch.setattr(attention, "ATTEND", mock.Mock(get=lambda impl: impl.forward.args[0]))
        with torch.inference_mode():
            (layers,) = attention.install_attention(runner, chooser, Decoding(["decode_attention"], 70, 16, 16, 2))
        return [choice.name for choice in layers.choices[1].values()], chooser.notices

    return choose


@pytest.mark.parametrize(
    ("tuned", "default", "vllm", "expected"),
    [
        (0.99, 1, 2, TUNED),
        (1.01, 1, 2, "amdllm"),
        (float("inf"), 1, 2, "amdllm"),
        (1.01, 2, 1, BACK_END),
        (0.99, 2, 1, TUNED),
    ],
)
def test_a_tuned_tile_must_beat_what_would_run_without_it(
    tuned, default, vllm, expected, choose_again, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Chooser, "passes_everywhere", lambda *_: True)  # The checks take seconds in the interpreter.
    choices, _ = choose_again({TUNED: tuned, "amdllm": default, BACK_END: vllm})
    (tmp_path / "log").write_text(capsys.readouterr().out)
    assert choices == [expected] * 3
    assert prove(read_logs([tmp_path / "log"]), folder).attention_tiles is (expected == TUNED)


def test_each_tile_is_checked_once_and_a_wrong_one_is_not_used(choose_again, monkeypatch):
    from amdllm.rl.fast.decoding import attention

    def spoil_the_smallest_tile(*arguments):
        checked[tile := arguments[3].tile, arguments[3].batch.prompt_tokens] += 1
        return paged_attention(*arguments) * (2 if tile.keys == 16 else 1)

    checked, paged_attention = Counter(), attention.paged_attention
    monkeypatch.setattr(attention, "paged_attention", spoil_the_smallest_tile)
    choices, notices = choose_again({TUNED: 1, "amdllm": 2, BACK_END: 3})
    assert choices == ["amdllm", TUNED, TUNED] and set(checked.values()) == {1}
    assert len({tile for tile, _ in checked}) == 3
    assert len(notices) == 1 and f"({TUNED}) failed its check" in notices[0]


def test_the_tuners_cache_has_the_layout_of_vllms(engine):
    from amdllm.rl.fast.decoding import attention
    from amdllm.tuning.attention.plan import AttentionKernel
    from amdllm.tuning.attention.workers import random_cache

    (runner,) = engine.llm.collective_rpc(lambda worker: worker.model_runner)
    (alike,) = attention._supported_layers(runner, Decoding([], 0, 0, 0, 0))
    in_vllm = alike._view(alike.layers[0].impl, alike.layers[0].kv_cache)
    in_tuner = random_cache(AttentionKernel(SHAPE, "float32", BACK_END, Load(1, 1, 1), 64), torch.device("meta"))
    assert [(each.shape[1:], each.stride()) for each in in_tuner] == [
        (each.shape[1:], each.stride()) for each in in_vllm
    ]
