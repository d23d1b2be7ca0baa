"""The trainer's weights, under the names that a weight sync gives them, loaded into vLLM's own models on a CPU."""

import importlib
import json
import re
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import DeviceConfig, LoadConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.transformers_utils.config import uses_mrope

from amdllm.models.families import TESTED_FAMILIES
from amdllm.models.loading import classifier_class, save_reward_model
from amdllm.patches.verl_workers import with_checkpoint_names
from amdllm.patches.vllm import adapt_to_verl_on_import
from tests.support.models import small_config, write_random_model

ATTENTION = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
NOT_ON_A_CPU = {"qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3"}  # They need a GPU, or more packages.
# vLLM's vision models import these for their image processors, and torchvision does not load beside a CPU's torch.
TORCHVISION = ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional")


@pytest.fixture
def empty_model(model_config, monkeypatch, tmp_path):
    """Builds vLLM's model for a folder, with NaN in every parameter."""
    platform = type(current_platform)
    monkeypatch.setattr(platform, "device_type", "cpu")
    monkeypatch.setattr(platform, "device_name", "cpu", raising=False)
    monkeypatch.setattr(platform, "get_attn_backend_cls", lambda *_, **__: ATTENTION)
    monkeypatch.setattr(platform, "is_out_of_tree", lambda _: True)

    importlib.import_module("transformers.image_utils")  # It must find that torchvision is missing.
    for name in TORCHVISION:
        monkeypatch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock(__spec__=mock.Mock()))
    adapt_to_verl_on_import()

    def build(folder):
        model = model_config(folder)
        config = VllmConfig(model, device_config=DeviceConfig("cpu"), parallel_config=ParallelConfig(worker_cls="none"))
        contexts.enter_context(set_current_vllm_config(config))
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        built = initialize_model(config)
        for parameter in built.parameters():
            parameter.data.fill_(torch.nan)
        return built

    with ExitStack() as contexts:
        yield build
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def tensors_of(model):
    """Without the attention's scales, which vLLM resets after any load."""
    buffers = {name: each for name, each in model.named_buffers() if not re.search(r"\._(q|k|v|prob)_scale$", name)}
    return dict(model.named_parameters()) | buffers


@pytest.mark.parametrize("architecture", [family for family in TESTED_FAMILIES if family not in NOT_ON_A_CPU])
def test_a_weight_sync_gives_vllm_what_the_saved_model_does(architecture, empty_model, tmp_path):
    from verl.utils.model import convert_weight_keys
    from verl.utils.vllm.patch import patch_vllm_moe_model_weight_loader
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    policy = write_random_model(tmp_path / "model", architecture, use_sliding_window=False)
    if "_vl" in architecture:
        (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(PIXELS))
    loaded = empty_model(tmp_path / "model")
    loaded.load_weights(load_file(tmp_path / "model/model.safetensors").items())

    packed = convert_weight_keys(policy.state_dict(), policy).items()
    for sent in (unfuse_moe_params(packed, architecture), packed):  # Merged with LoRA, verl leaves experts packed.
        synced = empty_model(tmp_path / "model")
        DummyModelLoader(LoadConfig("dummy")).load_weights(synced, policy.config)  # As verl starts vLLM.
        patch_vllm_moe_model_weight_loader(synced)
        for weight in with_checkpoint_names(sent, architecture):  # A bucket may end after any tensor.
            synced.load_weights([weight])
        torch.testing.assert_close(tensors_of(synced), tensors_of(loaded), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "glm4_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_vllm_loads_a_saved_reward_model(family, empty_model, tmp_path):
    (config := small_config(family, tie_word_embeddings=True)).num_labels = 1
    save_reward_model(classifier_class(config).from_config(config), tmp_path)
    loaded = empty_model(tmp_path)
    loaded.load_weights(load_file(tmp_path / "model.safetensors").items())
    assert not any(parameter.isnan().any() for parameter in loaded.parameters())
    assert not uses_mrope(loaded.config)


def test_qwen3_vl_adds_nothing_to_text_after_waking_in_memory_that_was_not_cleared(empty_model, tmp_path):
    from vllm.v1.worker.gpu_worker import Worker

    write_random_model(tmp_path / "model", "qwen3_vl")
    model = empty_model(tmp_path / "model")
    for features in model.deepstack_input_embeds:
        features.fill_(torch.nan)
    Worker.wake_up(mock.MagicMock(get_model=lambda: model), tags=["weights"])
    assert not model._get_deepstack_input_embeds(8)["deepstack_input_embeds_0"].any()
