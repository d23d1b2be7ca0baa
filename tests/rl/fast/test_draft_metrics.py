from types import SimpleNamespace

import pytest
import ray

from amdllm.rl.fast.decoding.acceptance import with_draft_metrics
from amdllm.rl.fast.decoding.settings import VARIABLE, Decoding


def manager(*counts):
    servers = [SimpleNamespace(take_draft_counts=SimpleNamespace(remote=lambda each=each: each)) for each in counts]
    return SimpleNamespace(server_handles=[*servers, "a user's own server"])


@pytest.fixture
def metrics_of(monkeypatch):
    monkeypatch.setenv(VARIABLE, Decoding(["speculation"], 64, 16, 16, 1).as_env()[VARIABLE])
    monkeypatch.setattr(ray, "get", lambda results: results)

    def step(**managers):
        trainer = with_draft_metrics(type("Trainer", (), {"step": lambda *_: None, **managers}))()
        trainer.step(metrics := {}, {})
        return metrics

    return step


def test_the_counts_of_colocated_and_separate_replicas_are_added(metrics_of):
    assert metrics_of(llm_server_manager=manager([10, 30, 6]), standalone_server_manager=manager([10, 10, 4])) == {
        "rollout/draft_length": 2,
        "rollout/tokens_per_decode_step": 1.5,
        "rollout/draft_acceptance": 0.25,
    }


def test_a_step_without_amdllms_servers_logs_nothing(metrics_of):
    assert metrics_of(llm_server_manager=manager()) == {}
