"""Attention for decoding (1 query a request) and for verifying a draft (4), beside vLLM's kernels and a plain copy.

    python -m benchmarks.paged_attention [--sweep]

It adds to benchmarks/results/kernels.json. The heads are Qwen2-7B's, in bfloat16, and the pages are shuffled. Each
kernel is timed in a graph. Bandwidth counts each distinct byte of KV once, and a copy's counts what it reads and
writes. The schedule is timed apart, since all layers of a step share one. `verify_attention_share` is the least share
of the copy's bandwidth over the cases without a shared prompt.

--sweep times other tiles too, and prints the five whose worst case is closest to that case's best.
"""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import triton
from torch import Tensor
from triton.testing import do_bench, do_bench_cudagraph

from amdllm.kernels.paged_attention import (
    AttentionTile,
    PagedBatch,
    Schedule,
    default_tile,
    paged_attention,
    reference_paged_attention,
)
from benchmarks.kernel_results import add_results

HEADS, KV_HEADS, HEAD_SIZE, PAGE = 28, 4, 128, 16
SCALE, GROUP, MAX_ERROR = HEAD_SIZE**-0.5, 8, 2e-2
TAIL = (torch.randn(64, generator=torch.Generator().manual_seed(0)) * 0.8).exp().mul(3000).clamp(64, 16384)
# Each request's length, and the tokens that each group of requests shares.
MIXES = {
    "8 of 16,000": ([16000] * 8, 0),
    "64 of 4,000": ([4000] * 64, 0),
    "64, heavy tail": (TAIL.int().tolist(), 0),
    "64 groups of 8 that share 2,048": ([2048 + 64] * 512, 2048),
}
SWEPT = {"keys": (32, 64, 128), "programs": (264, 396, 528, 1056), "num_warps": (2, 4), "num_stages": (2, 3)}
Call = Callable[[], Tensor]


class Case:
    def __init__(self, lengths: list[int], shared: int, queries: int, dtype: torch.dtype = torch.bfloat16) -> None:
        torch.manual_seed(0)
        requests, columns = len(lengths), math.ceil(max(lengths) / PAGE)
        table = torch.randperm(requests * columns).int().view(requests, columns)
        table[:, : shared // PAGE] = table[torch.arange(requests) // GROUP * GROUP, : shared // PAGE]
        starts = torch.arange(requests + 1).int() * queries
        self.batch = PagedBatch(starts, torch.tensor(lengths).int(), table, requests * queries, queries, shared)
        self.queries = torch.randn(requests * queries, HEADS, HEAD_SIZE, dtype=dtype)
        self.keys, self.values = torch.randn(2, requests * columns, PAGE, KV_HEADS, HEAD_SIZE, dtype=dtype)
        self.longest, self.shares = max(lengths), bool(shared)
        distinct = sum(lengths) - shared * (requests - requests // GROUP)
        self.bytes = 2 * distinct * KV_HEADS * HEAD_SIZE * dtype.itemsize
        inputs = (each.float() for each in (self.queries, self.keys, self.values))
        self.expected = reference_paged_attention(*inputs, self.batch, SCALE)

    def schedule(self, tile: AttentionTile) -> Schedule:
        return Schedule.of(self.batch, HEADS, self.keys.shape, tile)

    def amdllm(self, tile: AttentionTile) -> Call:
        schedule, output = self.schedule(tile), torch.empty_like(self.queries)
        return lambda: paged_attention(self.queries, self.keys, self.values, schedule, SCALE, output)

    def triton_attn(self) -> Call:
        """With the threshold and the segments that vLLM's back end gives it."""
        from vllm.v1.attention.backends.triton_attn import MIN_LAUNCH_GRID_SIZE_2D, NUM_PAR_SOFTMAX_SEGMENTS
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        shape = (MIN_LAUNCH_GRID_SIZE_2D // KV_HEADS, HEADS, NUM_PAR_SOFTMAX_SEGMENTS)
        output, segments = torch.empty_like(self.queries), (torch.empty(*shape, HEAD_SIZE), *torch.empty(2, *shape))
        starts, lengths, table, _, queries, _ = self.batch

        def attend() -> Tensor:
            unified_attention(
                self.queries, self.keys, self.values, output, starts, queries, lengths, self.longest, SCALE, True,
                (-1, -1), table, 0, None, None, None, shape[0], shape[2], *segments,
            )  # fmt: skip
            return output

        return attend

    def flash_attention_3(self) -> Call:
        """With its schedule made beforehand, as vLLM does."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        starts, lengths, table, _, queries, _ = self.batch
        schedule = get_scheduler_metadata(
            len(lengths), queries, self.longest, HEADS, KV_HEADS, HEAD_SIZE, lengths,
            cu_seqlens_q=starts, page_size=PAGE, causal=True,
        )  # fmt: skip
        return lambda: flash_attn_varlen_func(
            self.queries, self.keys, self.values, queries, starts, self.longest, seqused_k=lengths,
            softmax_scale=SCALE, causal=True, block_table=table, scheduler_metadata=schedule, fa_version=3,
        )  # fmt: skip

    def checked(self, call: Call) -> Call:
        if not (error := (call() - self.expected).abs().max() / self.expected.abs().max()) < MAX_ERROR:
            raise SystemExit(f"A kernel differs from the reference by {error:.1e} of the largest value.")
        return call

    def tb_s(self, call: Call) -> float:
        return round(self.bytes / time_us(self.checked(call)) / 1e6, 3)


def time_us(call: Callable[[], object]) -> float:
    return 1e3 * do_bench_cudagraph(call, rep=20, return_mode="median")


def copy_tb_s() -> float:
    """The faster of a plain copy and one in a graph, which may take a slower route."""
    source, target = torch.empty(2, 2**31, dtype=torch.uint8)
    copy = partial(target.copy_, source)
    return round(2 * source.nbytes / min(time_us(copy), 1e3 * do_bench(copy, return_mode="median")) / 1e6, 3)


def measure(case: Case) -> dict[str, float]:
    tile = default_tile(HEAD_SIZE)
    calls = {"amdllm": case.amdllm(tile), "TRITON_ATTN": case.triton_attn()}
    if not torch.version.hip and torch.cuda.get_device_capability()[0] == 9:
        calls["FlashAttention 3"] = case.flash_attention_3()
    schedule_us = round(time_us(lambda: case.schedule(tile)))
    return {name: case.tb_s(call) for name, call in calls.items()} | {"schedule_us": schedule_us}


def sweep(cases: list[Case]) -> None:
    speeds = {}
    for values in itertools.product(*SWEPT.values()):
        tile = default_tile(HEAD_SIZE)._replace(**dict(zip(SWEPT, values, strict=True)))
        with suppress(triton.OutOfResources):
            speeds[tile] = torch.tensor([case.tb_s(case.amdllm(tile)) for case in cases])
    best = torch.stack([*speeds.values()]).amax(dim=0)
    for tile in sorted(speeds, key=lambda each: -(speeds[each] / best).min())[:5]:
        print(tile, *(f"{speed:.2f}" for speed in speeds[tile]))


def main(sweeps: bool) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU.")
    torch.set_default_device("cuda")
    cases, rows, copy = [], [], copy_tb_s()
    for (name, mix), queries in itertools.product(MIXES.items(), (1, 4)):
        cases.append(Case(*mix, queries))
        rows.append({"lengths": name, "queries": queries} | measure(cases[-1]))
        print(json.dumps(rows[-1]), flush=True)
    least = min(row["amdllm"] for row, case in zip(rows, cases, strict=True) if not case.shares)
    figures = {"verify_attention_share": round(least / copy, 3), "copy_tb_s": copy, "attention_tb_s": rows}
    add_results(["benchmarks.paged_attention", *sys.argv[1:]], figures)
    print(f"The least share of a copy's {copy} TB/s is {least / copy:.0%}.")
    if sweeps:
        sweep(cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", action="store_true")
    main(parser.parse_args().sweep)
