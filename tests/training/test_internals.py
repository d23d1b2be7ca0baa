"""Each test fails when verl changes a private name that amdllm uses, or no longer needs it used."""

import inspect
from types import SimpleNamespace

import pytest
from verl.utils import model
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutReplica

from amdllm.training import internals
from amdllm.training.cpu.rollout import WeightSender


def test_the_rollout_adapter_registry():
    with pytest.raises(AssertionError):
        get_rollout_class("unregistered")
    internals.register_rollout_adapter("registered", "amdllm.training.cpu.rollout.WeightSender")
    assert get_rollout_class("registered") is WeightSender


def test_a_replicas_handle_and_address():
    replica = SimpleNamespace()
    internals.publish_server(replica, "handle", "address")
    assert RolloutReplica.server_handle.fget(replica) == "handle"
    assert RolloutReplica.server_address.fget(replica) == "address"


def test_the_critics_loader():
    assert '"flash_attention_2"' in inspect.getsource(model.load_valuehead_model)
    parameters = list(inspect.signature(model.load_valuehead_model).parameters)
    with internals.attention_implementation(SimpleNamespace(), "sdpa"):
        assert list(inspect.signature(model.load_valuehead_model).parameters) == parameters


def test_the_pinned_offload():
    source = inspect.getsource(FSDPEngine._build_fsdp_module)
    assert "self.engine_config.forward_only" in source and "pin_memory=True" in source
