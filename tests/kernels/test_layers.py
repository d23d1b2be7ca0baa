import pytest
import torch

from amdllm.kernels import layers
from amdllm.kernels.checks import MismatchError, check_norm, check_rotary, check_swiglu


@pytest.mark.parametrize(("hidden", "heads", "width"), [(1536, 12, 128), (576, 9, 64), (160, 2, 80)])
def test_the_fused_layers_match_float64(hidden, heads, width, device):
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * (device.type != "cpu")):
        check_norm(hidden, dtype, device)
        check_norm(hidden, dtype, device, has_offset=True)
        check_swiglu(dtype, device)
        check_rotary(heads, width, dtype, device)


def test_the_offset_norm_keeps_a_weight_that_is_small_beside_1(device):
    hidden, weight = torch.randn(3, 700, 64, device=device).half(), torch.full((64,), 4e-4, device=device).half()
    normed = layers.offset_norm(hidden, weight, 1e-6).double()
    assert (1 + weight == 1).all() and normed.square().mean().sqrt().item() == pytest.approx(1 + 4e-4, abs=2e-5)


def test_the_offset_norms_gradients_over_several_programs(device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 300, 256), (256,))]
    fused, plain = (norm(*inputs, 1e-6).square().sum() for norm in (layers.offset_norm, layers.reference_offset_norm))
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (fused, plain)), rtol=1e-4, atol=1e-4)


def test_swiglu_over_several_blocks_and_at_extremes(device):
    gate, up = 60 * torch.randn(2, 1, 3, 5000, device=device)
    torch.testing.assert_close(layers.swiglu(gate, up), layers.reference_swiglu(gate, up), rtol=1e-4, atol=1e-4)


def test_the_check_rejects_a_rotation_the_wrong_way(monkeypatch):
    monkeypatch.setattr(layers, "rotary", lambda heads, cos, sin: layers.reference_rotary(heads, cos, -sin))
    with pytest.raises(MismatchError):
        check_rotary(2, 32, torch.float32, torch.device("cpu"))
