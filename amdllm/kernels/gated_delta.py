"""What mixes the tokens of a gated-delta layer, over packed sequences: a short convolution, then the delta rule.

Nothing crosses from one sequence into the next. A sequence with a prefix starts from that prefix's last tokens in the
convolution, and from a fork of its final state in the rule.

The rule takes queries and keys as [tokens, heads, key width], values as [tokens, heads, value width], and a log decay
and a learning rate `beta` as [tokens, heads]. Its state is [heads, key width, value width].
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad, silu
from torch.nn.utils.rnn import pad_sequence

from amdllm.kernels.attention import Packing

CHUNK, NORM_EPSILON = 64, 1e-6


class ReceptiveFields(NamedTuple):
    """Which rows of the packed input the convolution reads for each token."""

    sources: Tensor  # `sources[lag, token]` is the row of the token `lag` places earlier in its sequence, or -1.
    # The reads of a prefix that is not packed right before its sequence, as [3, reads]: the lag, token and source.
    prefix_reads: Tensor | None = None


# From the input [tokens, channels], the weight [channels, taps] and the tokens' receptive fields.
Convolution = Callable[[Tensor, Tensor, ReceptiveFields], Tensor]
# From the rule's five inputs, the sequences' lengths and their initial states, to the output and the final states.
Rule = Callable[[Sequence[Tensor], tuple[int, ...], Tensor | None], tuple[Tensor, Tensor]]


def convolutions_for(device: torch.device) -> dict[str, Convolution]:
    triton = {} if device.type == "cpu" else {"Triton": fused_convolution}
    return triton | {"PyTorch": plain_convolution}


def rules_for(device: torch.device) -> dict[str, Rule]:
    library = {"flash-linear-attention": library_rule} if device.type != "cpu" and find_spec("fla") else {}
    return library | {"PyTorch": chunked_rule}


def convolve(convolution: Convolution, inputs: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """The causal depthwise convolution and its SiLU."""
    fields = _receptive_fields(packing.lengths, packing.prefixes, weight.shape[1], inputs.device)
    return convolution(inputs, weight, fields)


def recur(rule: Rule, inputs: Sequence[Tensor], packing: Packing) -> Tensor:
    """The gated delta rule, on normalised queries and keys."""
    if not packing.prefixes:
        return rule(inputs, packing.lengths, None)[0]
    count = 1 + max(prefix or 0 for prefix in packing.prefixes)
    assert set(packing.prefixes[:count]) == {None}, "the prefixes are packed first"
    tokens = sum(packing.lengths[:count])
    firsts, rests = zip(*(each.split([tokens, len(each) - tokens]) for each in inputs), strict=True)
    first_output, states = rule(firsts, packing.lengths[:count], None)
    states = torch.cat([states, torch.zeros_like(states[:1])])
    parents = _on_device(tuple(count if each is None else each for each in packing.prefixes[count:]), states.device)
    forks = embedding(parents, states.flatten(1)).unflatten(1, states.shape[1:])
    return torch.cat([first_output, rule(rests, packing.lengths[count:], forks)[0]])


def plain_convolution(inputs: Tensor, weight: Tensor, fields: ReceptiveFields) -> Tensor:
    """A product for each tap, since MIOpen would build a convolution kernel for each new length."""
    weight, after_zeros = weight.to(torch.promote_types(weight.dtype, torch.float32)), pad(inputs, (0, 0, 1, 0))
    total = inputs * weight[:, -1]
    for lag in range(1, weight.shape[1]):
        total = total + embedding(fields.sources[lag] + 1, after_zeros) * weight[:, -1 - lag]
    return silu(total).to(inputs.dtype)


def fused_convolution(inputs: Tensor, weight: Tensor, fields: ReceptiveFields) -> Tensor:
    return _FusedConvolution.apply(inputs.contiguous(), weight.flip(1).T.contiguous(), fields)


def library_rule(inputs: Sequence[Tensor], lengths: tuple[int, ...], initial: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets = (0, *accumulate(lengths))
    output, final = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=_on_device(offsets, inputs[0].device),
        cu_seqlens_cpu=_on_device(offsets, torch.device("cpu")),
    )
    return output[0], final


def chunked_rule(inputs: Sequence[Tensor], lengths: tuple[int, ...], initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """All sequences in step, a chunk at a time. Padding has no decay and no learning rate, so it leaves the state."""
    padded = [pad_sequence(each.split(list(lengths)), batch_first=True).transpose(1, 2) for each in _prepared(inputs)]
    keys, values, outputs = padded[1], padded[2], []
    state = keys.new_zeros(*keys.shape[:2], keys.shape[-1], values.shape[-1]) if initial is None else initial
    with torch.autocast(keys.device.type, enabled=False):
        for query, key, value, log_decay, beta in zip(*(each.split(CHUNK, 2) for each in padded), strict=True):
            total = log_decay.cumsum(-1)[..., None]
            since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
            errors = beta[..., None] * (value - since_start * key @ state)
            interference = beta[..., None] * (key @ key.mT) * between
            updates = torch.linalg.solve_triangular(interference, errors, upper=False, unitriangular=True)
            outputs.append(since_start * query @ state + (query @ key.mT * between) @ updates)
            state = since_start[..., -1:, :] * state + (key * between[..., -1, :, None]).mT @ updates
    rows = torch.cat(outputs, 2).transpose(1, 2)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]).to(inputs[2].dtype), state


def reference_rule(inputs: Sequence[Tensor], lengths: tuple[int, ...], initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rule's definition, token by token."""
    tokens, outputs, finals = zip(*_prepared(inputs), strict=True), [], []
    blank = inputs[1].new_zeros(*inputs[1].shape[1:], inputs[2].shape[-1])
    for number, length in enumerate(lengths):
        state = blank if initial is None else initial[number]
        for _ in range(length):
            query, key, value, log_decay, beta = next(tokens)
            state = state * log_decay.exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", beta, key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


def _prepared(inputs: Sequence[Tensor]) -> list[Tensor]:
    query, key, *rest = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in inputs)
    query, key = (each * (each.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for each in (query, key))
    return [query * query.shape[-1] ** -0.5, key, *rest]


@lru_cache(maxsize=2)  # Every layer needs the same.
def _receptive_fields(
    lengths: tuple[int, ...], prefixes: tuple[int | None, ...], taps: int, device: torch.device
) -> ReceptiveFields:
    assert all(lengths) or not prefixes, "an empty sequence has no last token for another to follow"
    ends = [*accumulate(lengths)]
    rows = torch.arange(ends[-1], dtype=torch.int32)
    previous = torch.cat([rows - 1, rows.new_tensor([-1])])  # The extra entry makes `previous[-1]` be -1.
    firsts = [end - length for end, length in zip(ends, lengths, strict=True)]
    last_of_prefix = [-1 if each is None else ends[each] - 1 for each in prefixes or [None] * len(lengths)]
    previous[firsts] = rows.new_tensor(last_of_prefix)
    sources = rows.repeat(taps, 1)
    for lag in range(1, taps):
        sources[lag] = previous[sources[lag - 1]]
    lags, readers = ((sources >= 0) & (sources != rows - torch.arange(taps)[:, None])).nonzero().T
    prefix_reads = torch.stack([lags, readers, sources[lags, readers]]).to(device) if len(lags) else None
    return ReceptiveFields(sources.to(device), prefix_reads)


@lru_cache(maxsize=8)  # The library caches its chunk indices by the identity of these tensors.
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device=device)


class _FusedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, taps: Tensor, fields: ReceptiveFields) -> Tensor:
        from amdllm.kernels import convolution_triton

        ctx.save_for_backward(inputs, taps, *fields)
        return convolution_triton.convolve(inputs, taps, fields.sources)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        from amdllm.kernels import convolution_triton

        inputs, taps, sources, prefix_reads = ctx.saved_tensors
        d_inputs, d_taps, d_sums = convolution_triton.gradients(inputs, taps, sources, d_output.contiguous())
        if prefix_reads is not None:  # Unlike `index_add_`, this sums in a fixed order.
            lags, readers, read = prefix_reads
            d_inputs.index_put_((read,), (d_sums[readers] * taps[lags]).to(d_inputs.dtype), accumulate=True)
        return d_inputs, d_taps, None
