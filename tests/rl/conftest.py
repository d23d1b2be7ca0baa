import importlib

import pytest
import torch


@pytest.fixture(scope="module")
def one_rank(device, tmp_path_factory):
    """A process group of one, with amdllm's engines registered as in a worker."""
    importlib.import_module("amdllm.rl.cpu.engine" if device.type == "cpu" else "amdllm.rl.fast.engine")
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    store = tmp_path_factory.mktemp("rendezvous") / "store"
    torch.distributed.init_process_group(backend, init_method=f"file://{store}", rank=0, world_size=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("amdllm.kernels.contenders.MARGIN", 1e3)  # No choice depends on how busy the GPU is.
        yield
    torch.distributed.destroy_process_group()


@pytest.fixture(params=["fsdp", "fsdp2"])
def strategy(request, device, one_rank):
    if request.param == "fsdp" and device.type == "cpu":
        pytest.skip("FSDP1 needs a GPU")
    return request.param


@pytest.fixture
def dtype(device):
    return "fp32" if device.type == "cpu" else "bf16"


@pytest.fixture
def assert_near(dtype):
    def check(actual, expected):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        assert (actual - expected).norm() / expected.norm() < (1e-4 if dtype == "fp32" else 4e-2)

    return check
