from dataclasses import replace

import pytest
import torch

from amdllm.kernels import head_triton
from amdllm.kernels.checks import TOLERANCE, MismatchError, check_head, relative_errors
from amdllm.kernels.head import Passes, fused_head, passes_for, reference_head

TRITON = Passes(head_triton.accumulate, head_triton.differentiate, slice_elements=2**28)
PYTORCH = passes_for(torch.device("cpu"))
both_passes = pytest.mark.parametrize("passes", [TRITON, PYTORCH], ids=["triton", "pytorch"])


def make_inputs(tokens, width, vocabulary, dtype, device, spread=1.0):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device).to(dtype)
    weight = (torch.randn(vocabulary, width, device=device) * spread * width**-0.5).to(dtype)
    labels = torch.randint(vocabulary, (tokens,), device=device)
    labels[0], labels[-1] = 0, vocabulary - 1
    return hidden, weight, labels, 0.5 + torch.rand(tokens, device=device)


def errors_against_float64(passes, hidden, weight, labels, scale):
    return relative_errors(
        lambda h, w: fused_head(h, w, labels, scale, passes),
        lambda h, w: reference_head(h, w, labels, scale),
        [hidden, weight],
    )


@both_passes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "vocabulary", "slice_width"), [(1, 7, 256), (5, 257, 256), (9, 4999, 2304)])
def test_values_and_gradients_match_float64(passes, dtype, tokens, vocabulary, slice_width, device):
    passes = replace(passes, slice_elements=tokens * slice_width)
    errors = errors_against_float64(passes, *make_inputs(tokens, 48, vocabulary, dtype, device))
    assert all(error < (1e-5 if dtype == torch.float32 else TOLERANCE[dtype] / 2) for error in errors), errors


@both_passes
def test_logits_in_the_hundreds_neither_overflow_nor_lose_the_entropy(passes, device):
    inputs = make_inputs(16, 48, 3000, torch.float32, device, spread=40.0)
    errors = errors_against_float64(replace(passes, slice_elements=16 * 1024), *inputs)
    assert all(error < 1e-3 for error in errors), errors


@both_passes
def test_a_frozen_head_still_passes_the_gradient_on(passes, device):
    hidden, weight, labels, scale = make_inputs(6, 32, 500, torch.float32, device)
    hidden.requires_grad_()
    (actual,) = torch.autograd.grad(fused_head(hidden, weight, labels, scale, passes)[0].sum(), hidden)
    (expected,) = torch.autograd.grad(reference_head(hidden, weight, labels, scale)[0].sum(), hidden)
    torch.testing.assert_close(actual, expected)


def test_no_slice_holds_more_logits_than_allowed():
    sizes = []

    def recording(function):
        return lambda logits, *rest: (sizes.append(logits.numel()), function(logits, *rest))

    passes = Passes(recording(PYTORCH.accumulate), recording(PYTORCH.differentiate), slice_elements=10 * 512)
    hidden, weight, labels, scale = make_inputs(10, 8, 4000, torch.float32, "cpu")
    sum(fused_head(hidden.requires_grad_(), weight, labels, scale, passes)).sum().backward()
    assert max(sizes) == 10 * 512
    assert sum(sizes) == 2 * 10 * 4000


@pytest.mark.parametrize("cap", [0.0, 30.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_check_at_worker_start_accepts_the_kernels(dtype, cap, device):
    assert check_head(TRITON, 64, dtype, device, cap) is None


@pytest.mark.parametrize(
    "broken",
    [
        replace(PYTORCH, accumulate=lambda logits, labels, *rest: PYTORCH.accumulate(logits, labels + 1, *rest)),
        replace(PYTORCH, differentiate=lambda logits, *rest: None),
        replace(PYTORCH, differentiate=lambda logits, *rest: logits.fill_(torch.nan)),
    ],
    ids=["wrong label", "no gradient", "nan"],
)
def test_the_check_at_worker_start_rejects_a_wrong_kernel(broken):
    with pytest.raises(MismatchError):
        check_head(broken, 64, torch.bfloat16, torch.device("cpu"))


@pytest.mark.gpu
def test_qwen2_7b_sized_head_matches_float64(device, record_property):
    inputs = make_inputs(2500, 3584, 152064, torch.bfloat16, device, spread=2.0)
    errors = errors_against_float64(passes_for(device), *inputs)
    record_property("relative_errors", errors)
    assert all(error < 1e-2 for error in errors), errors


@pytest.mark.gpu
def test_memory_stays_far_below_the_whole_logits(device, record_property):
    tokens, vocabulary = 32768, 152064
    hidden, weight, labels, scale = make_inputs(tokens, 3584, vocabulary, torch.bfloat16, device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sum(
        fused_head(hidden.requires_grad_(), weight.requires_grad_(), labels, scale, passes_for(device))
    ).sum().backward()
    extra_bytes = torch.cuda.max_memory_allocated() - before - hidden.grad.nbytes - weight.grad.nbytes
    record_property("extra_gib", extra_bytes / 2**30)
    assert extra_bytes < tokens * vocabulary * 2 / 5
