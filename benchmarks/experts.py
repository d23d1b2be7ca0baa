"""One layer's experts, forward and backward in bfloat16, beside other implementations and dense GEMMs.

    python -m benchmarks.experts [MODEL:TOKENS ...] [--liger MODEL ...] [--profile] [--tuning-run FOLDER]

It adds to benchmarks/results/kernels.json. Routing is mildly skewed. `grouped_mm` is transformers' default. `loop` is
its fallback, which runs one GEMM for each expert, as PyTorch's grouped GEMM does on ROCm. Extra memory is the peak
beyond the inputs and the weights, and so includes the weights' gradients.

Liger autotunes for the first case of each model. Its candidates are first compiled on all cores.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from amdllm.kernels.contenders import grouped_mm_experts
from amdllm.kernels.experts import architecture_of, fused_experts
from amdllm.kernels.experts_tiles import Tiles, nearest_tiles
from amdllm.tuned_files.training import TrainingTiles
from benchmarks.kernel_results import add_results

# Experts, top-k, hidden and inner size.
MODELS = {
    "qwen3-30b": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
    "granite-1b": (32, 8, 1024, 512),
    "qwen3-next": (512, 10, 2048, 512),
}
CASES = ["qwen3-30b:16384", "qwen3-30b:4096", "mixtral:16384", "granite-1b:16384", "qwen3-next:16384"]
SKEW = 0.5  # The deviation of each expert's bias, beside logits of deviation 1.
Experts = Callable[..., Tensor]


class Layer:
    def __init__(self, model: str, tokens: int) -> None:
        experts, top_k, hidden, inner = MODELS[model]
        torch.manual_seed(0)
        with torch.device("cuda"):
            logits, self.chosen = (torch.randn(tokens, experts) + SKEW * torch.randn(experts)).topk(top_k)
            shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
            matrices = [torch.randn(shape, dtype=torch.bfloat16).mul_(0.02) for shape in shapes]
            states, self.upstream = torch.randn(2, tokens, hidden, dtype=torch.bfloat16)
        self.leaves = [each.detach().requires_grad_() for each in (states, logits.softmax(-1).bfloat16(), *matrices)]
        self.flops = 18 * tokens * top_k * hidden * inner

    def run(self, experts: Experts) -> None:
        torch.autograd.grad(experts(*self.leaves, self.chosen), self.leaves, self.upstream)

    def tflops(self, call: Callable[[], None]) -> int:
        return round(self.flops / do_bench(call, rep=300, return_mode="median") / 1e9)

    def measure(self, experts: Experts) -> dict[str, float]:
        tflops, before = self.tflops(lambda: self.run(experts)), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.run(experts)
        return {"tflops": tflops, "extra_gib": round((torch.cuda.max_memory_allocated() - before) / 2**30, 2)}

    def dense_tflops(self) -> int:
        """The six GEMMs of a forward and a backward pass, with one expert's weights for every slot."""
        states, _, (gate_up, *_), (down, *_) = (leaf.detach() for leaf in self.leaves)
        rows = states.repeat(self.chosen.shape[1], 1)

        def gemms() -> None:
            both = rows @ gate_up.T
            inner = both[:, : down.shape[1]]
            outputs = inner @ down.T
            _ = outputs @ down, outputs.T @ inner, both @ gate_up, both.T @ rows

        return self.tflops(gemms)

    def kernel_times_us(self, experts: Experts) -> list[tuple[str, int]]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.run(experts)
            torch.cuda.synchronize()
        return [(event.name[:40], round(event.device_time)) for event in profile.events() if event.device_time > 10]


def loop(*inputs: Tensor) -> Tensor:
    with mock.patch("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False):
        return grouped_mm_experts(*inputs)


def liger(hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(hidden, gate_up, down, chosen.int(), weights)


def compile_ligers_share(model: str, share: int, shares: int) -> None:
    """Autotune over one share of the candidates, which leaves those in Triton's cache."""
    from liger_kernel.ops import fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel.configs, kernel.cache_results = kernel.configs[share::shares] or kernel.configs[:1], False
            kernel.do_bench = lambda call, quantiles: (call(), [1.0] * len(quantiles))[1]
    Layer(model, 1024).run(liger)


def compile_liger(model: str) -> None:
    shares = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(shares, get_context("spawn")) as pool:
        list(pool.map(compile_ligers_share, [model] * shares, range(shares), [shares] * shares))


def measure(model: str, tokens: int, given: argparse.Namespace) -> dict:
    layer, others = Layer(model, tokens), {"grouped_mm": grouped_mm_experts, "loop": loop}
    arms: dict[str, Experts] = {"fused": fused_experts}
    tiles = given.tuning_run and TrainingTiles.find(given.tuning_run)
    if tiles and tiles.layer == MODELS[model]:
        table = tiles.tables[architecture_of(layer.chosen.device)]
        tuned = nearest_tiles({size: Tiles.of(configs) for size, configs in table.items()}, tokens)
        arms["fused, tuned"] = lambda *inputs: fused_experts(*inputs, tuned)
    arms |= others | ({"liger": liger} if model in given.liger else {})
    case = {"model": model, "tokens": tokens} | {name: layer.measure(experts) for name, experts in arms.items()}
    if given.profile:
        print(layer.kernel_times_us(arms.get("fused, tuned", fused_experts)))
    gradients_gib = round(sum(leaf.nbytes for leaf in layer.leaves) / 2**30, 2)
    return case | {"gradients_gib": gradients_gib, "dense_tflops": layer.dense_tflops()}


def main(given: argparse.Namespace) -> None:
    for model in given.liger:
        compile_liger(model)
    cases = []
    for model, _, tokens in (case.partition(":") for case in given.cases):
        cases.append(measure(model, int(tokens), given))
        print(json.dumps(cases[-1]), flush=True)
    if headline := [case for case in cases if f"{case['model']}:{case['tokens']}" == CASES[0]]:
        argv = ["FOLDER" if word == str(given.tuning_run) else word for word in sys.argv[1:]]
        add_results(["benchmarks.experts", *argv], {"experts_tflops": headline[0]["fused"]["tflops"], "experts": cases})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--liger", nargs="+", default=[], choices=MODELS, help="the models for which to time Liger too")
    parser.add_argument("--profile", action="store_true", help="print the microseconds of each fused kernel")
    parser.add_argument("--tuning-run", type=Path, help="also time the tiles of this run of `amdllm tune`")
    main(parser.parse_args())
