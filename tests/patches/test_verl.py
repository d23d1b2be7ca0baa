"""Each test fails when verl changes the behaviour that a patch relies on, or no longer needs the patch."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import verl
from transformers import LlamaConfig
from verl.experimental.agent_loop.agent_loop import AgentLoopBase
from verl.experimental.reward_loop import reward_loop
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import model, tensordict_utils
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutReplica

from amdllm.patches import verl_workers
from amdllm.rewards.guard import FAILURE
from amdllm.rl.checks import with_checks
from amdllm.rl.cpu.rollout import WeightSender
from amdllm.rl.planning.tools import VERLS_AGENTS


def test_the_rollout_adapter_registry():
    with pytest.raises(AssertionError):
        get_rollout_class("unregistered")
    verl_workers.register_rollout_adapter("registered", "amdllm.rl.cpu.rollout.WeightSender")
    assert get_rollout_class("registered") is WeightSender


def test_a_replicas_handle_and_address():
    replica = SimpleNamespace(_server_handle=None, _server_address=None)
    verl_workers.publish_server(replica, "handle", "address")
    assert RolloutReplica.server_handle.fget(replica) == "handle"
    assert RolloutReplica.server_address.fget(replica) == "address"


def test_the_critics_loader():
    assert '"flash_attention_2"' in inspect.getsource(model.load_valuehead_model)
    parameters = list(inspect.signature(model.load_valuehead_model).parameters)
    with verl_workers.attention_implementation(LlamaConfig(), "sdpa", keeps_layers=False):
        assert list(inspect.signature(model.load_valuehead_model).parameters) == parameters


@pytest.mark.parametrize("lengths", [[9, 9, 9], [30, 30], [4, 4], [9], [4], [9, 5, 7]])
def test_a_vision_models_positions_are_nested_along_the_tokens(lengths):
    positions = [torch.randint(99, (4, length)) for length in lengths]
    columns = {"position_ids": positions, "input_ids": [each[0] for each in positions]}
    batch = tensordict_utils.get_tensordict(
        {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()}
    )
    assert (batch["position_ids"].shape[1] == 4) == (len(set(lengths)) > 1)
    in_worker, in_engine = verl_workers.FIX_POSITIONS
    with in_worker.replaced(in_worker.get()), in_engine.replaced(in_engine.get()):
        verl_workers.allow_batches_of_equal_lengths()
        in_worker.get()(batch)
        in_engine.get()(batch)
    torch.testing.assert_close(batch["position_ids"].unbind(), positions)


def test_the_pinned_offload():
    source = inspect.getsource(FSDPEngine._build_fsdp_module)
    assert "self.engine_config.forward_only" in source and "pin_memory=True" in source


def test_the_saving_and_the_metrics_of_a_step():
    loop, metrics = inspect.getsource(PPOTrainer.fit), inspect.signature(PPOTrainer._compute_metrics)
    assert loop.index("self._save_checkpoint()") < loop.index("self.on_step_end()") < loop.index("_compute_metrics")
    assert list(metrics.parameters) == ["self", "batch", "metrics", "timing_raw", "global_steps", "epoch"]
    assert "self._rollout_moe_lb_metrics_accumulator" in inspect.getsource(PPOTrainer._compute_metrics)


def checked_trainer():
    return object.__new__(with_checks(PPOTrainerSync))


def test_validation_with_keys_that_only_some_responses_have():
    results = {"reward": [1, 0, 0, 1], "acc": [1, 0, 0, None], "length": [2, None, 4, None]}
    results |= {"pred": [None, "4", None, None], FAILURE: ["", "no result", "", ""]}
    arguments = ["sums", "sums", "sums", "code"], ["a", "b", "c", "d"], results, []
    if verl.__version__ == "0.9.0":
        with pytest.raises(TypeError):
            object.__new__(PPOTrainerSync)._val_metrics_update(*arguments)
    assert checked_trainer()._val_metrics_update(*arguments) == pytest.approx(
        {
            "val-core/sums/acc/mean@1": 1 / 3,
            "val-aux/sums/reward/mean@1": 1 / 3,
            "val-aux/sums/length/mean@1": 3,
            "val-aux/sums/failed_share/mean@1": 1 / 3,
            "val-core/code/reward/mean@1": 1,
            "val-aux/code/failed_share/mean@1": 0,
        }
    )


@pytest.mark.skipif(verl.__version__ == "0.9.0", reason="verl counts lost responses from 0.9.1 on")
def test_validation_counts_a_lost_response_as_wrong_in_its_own_source():
    expected = {("sums", "a"): 1, ("sums", "lost"): 1, ("code", "b"): 1}
    arguments = ["sums", "code"], ["a", "b"], {"acc": [1, 1]}, []
    metrics = checked_trainer()._val_metrics_update(*arguments, expected_acc_counts=expected)
    assert (metrics["val-core/sums/acc/mean@1"], metrics["val-core/code/acc/mean@1"]) == (0.5, 1)


def test_the_phases_that_are_checked():
    step = inspect.getsource(PPOTrainer._step_once)
    order = [step.index(f"self.{name}(") for name in ("_compute_old_log_prob", "_compute_advantage", "_update_critic")]
    assert order == sorted(order) and "self._validate()" in inspect.getsource(PPOTrainer.fit)
    assert "self._load_checkpoint()" in inspect.getsource(PPOTrainer._setup)
    assert "self.train_dataloader.load_state_dict(" in inspect.getsource(PPOTrainer._load_checkpoint)


def test_the_agents_registry_and_their_cut_of_a_prompt():
    assert sorted(verl_workers.registered_agents()) == sorted(VERLS_AGENTS)
    agent = SimpleNamespace(rollout_config=SimpleNamespace(prompt_length=2))
    assert AgentLoopBase._cap_text_prompt_length(agent, [1, 2, 3]) == [2, 3]


def test_the_reward_loop():
    manager, setup = reward_loop.RewardLoopManager, inspect.getsource(PPOTrainer)
    assert "self._preprocess_reward_inputs(data)" in inspect.getsource(reward_loop.RewardLoopWorker.compute_score_disrm)
    assert "self.reward_loop_workers_class.options(" in inspect.getsource(manager._init_reward_loop_workers)
    assert "= RewardModelManager(" in inspect.getsource(manager.__init__) and "= RewardLoopManager(" in setup
    assert "self.reward_loop_manager.compute_rm_score(" in inspect.getsource(PPOTrainer._compute_reward_colocate)
