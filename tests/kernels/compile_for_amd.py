"""Compile every Triton kernel for Instinct GPUs, and print what each needs as JSON. No GPU is used.

It is a script because the test session interprets Triton, which cannot be undone within a process.
"""

import itertools
import json
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from amdllm.kernels import head_triton


def compile_kernel(kernel, architecture, dtype, aligned):
    pointers = {"logits": f"*{dtype}", "labels": "*i64", "scales": "*fp32", "state": "*fp32"}
    signature = pointers | {"tokens": "i32", "width": "i32", "BLOCK": "constexpr"}
    # As at a launch: pointers are always aligned, and the width is when the vocabulary is a multiple of 16.
    divisible = [*pointers, "width"] if aligned else pointers
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in divisible}
    source = ASTSource(kernel, signature, {"BLOCK": head_triton.BLOCK}, attributes)
    compiled = triton.compile(source, GPUTarget("hip", architecture, 64), {"num_warps": head_triton.NUM_WARPS})
    counts = ("vgpr_count", "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
    usage = {name: int(re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1]) for name in counts}
    return {"kernel": kernel.__name__, "architecture": architecture, "lds_bytes": compiled.metadata.shared, **usage}


if __name__ == "__main__":
    kernels = [value for value in vars(head_triton).values() if isinstance(value, triton.JITFunction)]
    cases = itertools.product(kernels, ["gfx942", "gfx950"], ["bf16", "fp16", "fp32"], [True, False])
    print(json.dumps([compile_kernel(*case) for case in cases]))
