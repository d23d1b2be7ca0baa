"""amdllm's fused head against verl's Triton kernel and against the roofline.

    python benchmarks/fused_head.py
    python benchmarks/fused_head.py --cpu

Each head gives log-probabilities and entropies for the same bfloat16 inputs, alone (forward) and with the gradients of
both inputs (both). The heads take turns, and the median of the rounds counts. Errors are relative to float32 PyTorch.

The roofline is the time of the GEMMs that no head can avoid, one forward and three in all, at the best rate that the
vendor's library reaches here, on those of any size or on a large square. A head that keeps no logits must repeat the
first GEMM, so it can reach 75% in `both`. The weight's bytes take less time than that from a few hundred tokens on.

verl's kernel needs a GPU, so --cpu times its PyTorch back end instead, at a tiny size.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from verl.utils.experimental.torch_functional import FusedLinearForPPO

from amdllm.kernels.head import fused_head, passes_for, reference_head

SIZES = {"1.5b": (1536, 151936), "7b": (3584, 152064)}  # Qwen2.5's width and vocabulary.
TINY_SIZES, CHECKED_TOKENS, LOGIT_DEVIATION = {"tiny": (64, 2048)}, 1024, 2.0


def heads_for(device: torch.device) -> dict[str, Callable]:
    def ours(hidden, weight, labels):
        return fused_head(hidden, weight, labels, torch.ones(len(labels), device=device), passes_for(device))

    if device.type == "cpu":
        return {"verl torch": FusedLinearForPPO(), "amdllm": ours}
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return {"verl Triton": lambda *inputs: linear_cross_entropy(*inputs, 1.0, "none"), "amdllm": ours}


def make_inputs(tokens: int, width: int, vocabulary: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    hidden = torch.randn(tokens, width, dtype=dtype, device=device)
    weight = torch.randn(vocabulary, width, dtype=dtype, device=device) * (LOGIT_DEVIATION / width**0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocabulary, (tokens,), device=device)


@torch.no_grad()
def forward(head: Callable, inputs: tuple) -> tuple:
    return head(*inputs)


def both(head: Callable, inputs: tuple) -> tuple:
    outputs = head(*inputs)
    upstream = [torch.full_like(output, weight) for output, weight in zip(outputs, (1.0, 0.1), strict=True)]
    return *outputs, *torch.autograd.grad(outputs, inputs[:2], upstream)


def worst_errors(heads: dict[str, Callable], width: int, vocabulary: int, device: torch.device) -> dict[str, float]:
    hidden, weight, labels = inputs = make_inputs(CHECKED_TOKENS, width, vocabulary, device)
    plain = partial(reference_head, scale=torch.ones(CHECKED_TOKENS, device=device))
    expected = both(plain, (hidden.float(), weight.float(), labels))
    pairs = {name: zip(both(head, inputs), expected, strict=True) for name, head in heads.items()}
    return {name: max(((a - b).norm() / b.norm()).item() for a, b in found) for name, found in pairs.items()}


def timings_s(calls: dict[str, Callable], rounds: int, device: torch.device) -> dict[str, list[float]]:
    seconds, synchronize = {name: [] for name in calls}, torch.get_device_module(device).synchronize
    for _ in range(rounds + 1):
        for name, call in calls.items():
            synchronize()
            began = time.perf_counter()
            call()
            synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: each[1:] for name, each in seconds.items()}


@torch.no_grad()
def gemm_flops(hidden: torch.Tensor, weight: torch.Tensor, rounds: int) -> float:
    logits, side = hidden @ weight.T, 256 if hidden.is_cpu else 8192
    square = torch.randn(side, side, dtype=hidden.dtype, device=hidden.device)
    products = [(hidden, weight.T), (logits, weight), (logits.T, hidden), (square, square.T)]
    seconds = timings_s({str(n): partial(torch.mm, *pair) for n, pair in enumerate(products)}, rounds, hidden.device)
    return max(2 * a.numel() * b.shape[1] / median(s) for (a, b), s in zip(products, seconds.values(), strict=True))


def added_memory(call: Callable, device: torch.device) -> str:
    if device.type == "cpu":
        return "-"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f}"


def compare(size: str, shape: tuple[int, int], tokens: int, flops: float, rounds: int, device: torch.device) -> None:
    heads, inputs = heads_for(device), make_inputs(tokens, *shape, device)
    errors = worst_errors(heads, *shape, device)
    print(f"\n{size}, {tokens} tokens")
    print(f"{'':<22}{'ms':>9}{'range':>18}{'of roofline':>13}{'times verl':>12}{'added GiB':>11}{'error':>9}")
    for work, gemms in ((forward, 1), (both, 3)):
        calls = {name: partial(work, head, inputs) for name, head in heads.items()}
        seconds, floor_s = timings_s(calls, rounds, device), gemms * 2 * tokens * shape[0] * shape[1] / flops
        verls_s = median(next(iter(seconds.values())))
        for name, each in seconds.items():
            spread, taken_s = f"{min(each) * 1e3:.2f} to {max(each) * 1e3:.2f}", median(each)
            figures = f"{taken_s * 1e3:9.2f}{spread:>18}{floor_s / taken_s:13.0%}{verls_s / taken_s:12.2f}"
            memory = added_memory(calls[name], device)
            print(f"{work.__name__:<9}{name:<13}{figures}{memory:>11}{errors[name]:9.0e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 16384])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    if not given.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu runs a tiny size without one")
    on, sizes = (torch.device("cpu"), TINY_SIZES) if given.cpu else (torch.device("cuda"), SIZES)
    cases = [(name, shape, count) for name, shape in sizes.items() for count in given.tokens]
    best = max(gemm_flops(*make_inputs(count, *shape, on)[:2], given.rounds) for _, shape, count in cases)
    print(f"{'CPU' if given.cpu else torch.cuda.get_device_name()}; GEMMs reach {best / 1e12:.3g} TFLOP/s")
    for case in cases:
        compare(*case, best, given.rounds, on)
