"""Dense GEMMs, tuned by the library that vLLM calls. Only workers import `bench` and the two libraries."""

from typing import Any


def start_bench() -> Any:
    from amdllm.tuning.gemm.bench import GemmBench

    return GemmBench()
