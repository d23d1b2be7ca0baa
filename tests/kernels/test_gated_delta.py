import pytest
import torch
from torch.nn.functional import conv1d, silu

from amdllm.kernels import gated_delta
from amdllm.kernels.attention import Packing
from amdllm.kernels.checks import MismatchError, check_convolution, check_rule, rule_inputs

CPU, STATE = torch.device("cpu"), (2, 16, 32)
SHARED = Packing.with_prefixes([2, 5, 4, 1, 3], [None, None, 1, 0, None], CPU)
COPIED = [[0, 1], [2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 7, 8, 9, 10], [0, 1, 11], [12, 13, 14]]


def from_copies(operation):
    """Run each sequence alone, after a copy of its prefix."""
    return torch.cat([operation(tokens)[-length:] for tokens, length in zip(COPIED, SHARED.lengths, strict=True)])


def test_a_sequence_is_convolved_with_its_own_prefix_and_nothing_else():
    inputs, weight = torch.randn(15, 6), torch.randn(6, 4)
    expected = from_copies(lambda tokens: silu(conv1d(inputs[tokens].T, weight[:, None], padding=3, groups=6)).T[:-3])
    torch.testing.assert_close(gated_delta.convolve(gated_delta.plain_convolution, inputs, weight, SHARED), expected)


def test_the_fused_convolutions_gradients_reach_a_prefix_from_each_of_its_sequences(device):
    packing = Packing.with_prefixes([1, 40, 300, 2, 1, 30, 9], [None, None, 1, 1, 0, 1, None], device)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((383, 72), (72, 4))]
    losses = (
        gated_delta.convolve(each, *inputs, packing).square().sum()
        for each in (gated_delta.fused_convolution, gated_delta.plain_convolution)
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses), rtol=1e-4, atol=1e-3)


def test_a_sequence_starts_from_its_own_prefixs_state():
    inputs, rule = rule_inputs(15, STATE, torch.float32, CPU), gated_delta.reference_rule
    expected = from_copies(lambda tokens: rule([each[tokens] for each in inputs], (len(tokens),), None)[0])
    torch.testing.assert_close(gated_delta.recur(rule, inputs, SHARED), expected)


def test_every_rule_and_convolution_matches_float64(device):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    for rule in gated_delta.rules_for(device).values():
        check_rule(rule, STATE, dtype, device)
    for taps in (2, 4):
        check_convolution(gated_delta.fused_convolution, taps, dtype, device)


def test_the_check_rejects_a_rule_whose_state_runs_on_into_the_next_sequence():
    def leaking(inputs, lengths, initial):
        output = gated_delta.chunked_rule(inputs, (sum(lengths),), None if initial is None else initial[:1])[0]
        return output, gated_delta.chunked_rule(inputs, lengths, initial)[1]

    with pytest.raises(MismatchError):
        check_rule(leaking, STATE, torch.float32, CPU)
