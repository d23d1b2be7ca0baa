"""The baselines' stand-ins, kept out of `sys.modules`, where verl and amdllm would take them for the real ones."""

from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from amdllm.kernels.attention import Packing, reference_attention
from benchmarks.step.arms import STAND_INS


def load(path):
    spec = spec_from_file_location("stand_in", STAND_INS / path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def with_gradients(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*(leaf * 1 for leaf in leaves))
    upstream = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output)
    return output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("in_place", [False, True])
def test_cross_entropy_and_its_gradient_match_pytorch(device, in_place):
    pytest.importorskip("triton")
    module = load("flash_attn/flash_attn/ops/triton/cross_entropy.py")
    argv = module.BLOCK + 100
    logits, labels = 3 * torch.randn(3, argv, device=device), torch.tensor([0, 77, argv - 1], device=device)
    actual = with_gradients(lambda x: module.cross_entropy_loss(x, labels, inplace_backward=in_place)[0], logits)
    expected = with_gradients(partial(torch.nn.functional.cross_entropy, target=labels, reduction="none"), logits)
    assert_near(actual, expected, 1e-5)


def test_the_convolution_matches_verls_loop_over_sequences(device):
    pytest.importorskip("triton")
    convolve, lengths = load("causal_conv1d/causal_conv1d.py").causal_conv1d_fn, [2, 40, 7]
    numbers = torch.repeat_interleave(torch.tensor(lengths, device=device))[None].int()
    inputs = torch.randn(1, sum(lengths), 16, device=device).mT, torch.randn(16, 4, device=device)

    def each_alone(x, weight):
        parts = (conv1d(pad(part, (3, 0)), weight[:, None], groups=16) for part in x.split(lengths, 2))
        return silu(torch.cat([*parts], 2))

    actual = with_gradients(partial(convolve, bias=None, activation="silu", seq_idx=numbers), *inputs)
    assert_near(actual, with_gradients(each_alone, *inputs), 1e-3)


@pytest.mark.gpu
def test_attention_and_its_gradients_match_the_reference(device):
    module = load("flash_attn/flash_attn/__init__.py")
    offsets = torch.tensor([0, 5, 140, 300], dtype=torch.int32, device=device)
    inputs = [torch.randn(300, heads, 128, dtype=torch.bfloat16, device=device) for heads in (12, 2, 2)]

    def expected(offsets):
        plain = partial(reference_attention, packing=Packing.of(offsets), scale=0.1, window=None)
        return with_gradients(plain, *(tensor.float() for tensor in inputs))

    def packed(*qkv):
        return module.flash_attn_varlen_func(*qkv, offsets, offsets, 160, 160, softmax_scale=0.1, causal=True)

    def single(*qkv):
        return module.flash_attn_func(*(tensor[None] for tensor in qkv), softmax_scale=0.1, causal=True)[0]

    assert_near(with_gradients(packed, *inputs), expected(offsets), 0.02)
    assert_near(with_gradients(single, *inputs), expected(offsets[[0, -1]]), 0.02)
