"""Compile every Triton kernel for Instinct GPUs, and print what each needs as JSON. No GPU is used.

It is a script because the test session interprets Triton, which cannot be undone within a process.
"""

import itertools
import json
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from amdllm.kernels import (
    convolution_triton,
    drafts_triton,
    experts_triton,
    head_triton,
    layers_triton,
    paged_attention_triton,
    paged_schedule_triton,
    sampling_triton,
)
from amdllm.kernels.experts_tiles import INSTINCT_TILES, SMALL_TILES
from amdllm.kernels.paged_attention import default_tile

# Any other argument points to values of the model's type.
TYPES = {
    "labels": "*i64",
    "scales": "*fp32",
    "state": "*fp32",
    "direction": "fp32",
    "epsilon": "fp32",
    "sources": "*i32",
    "shares": "*fp32",
}
TYPES |= dict.fromkeys(("tokens", "count", "width", "rows", "heads"), "i32")
EXPERTS_TYPES = dict.fromkeys(("slots", "tokens", "bounds"), "*i32")
DRAFTS_TYPES = dict.fromkeys(("tokens", "lengths"), "*i32") | dict.fromkeys(("sources", "sizes", "drafts"), "*i64")
SCHEDULE = ("query_starts", "lengths", "table", "records", "own_records", "shared_records", "members", "slot_bounds")
ATTENTION_TYPES = dict.fromkeys((*SCHEDULE, "last_pages", "depths", "prefixes"), "*i32")
ATTENTION_TYPES |= {"log_sums": "*fp32", "scale": "fp32"}
ATTENTION_TYPES |= dict.fromkeys(("table_stride", "wave", "min_span"), "i32")
SAMPLING_TYPES = dict.fromkeys(("row_starts", "input_ids", "prompt_lengths", "counts", "rejected", "row_ids"), "*i32")
SAMPLING_TYPES |= dict.fromkeys(("row_tokens", "positions", "slots", "seeds", "tokens"), "*i64")
SAMPLING_TYPES |= dict.fromkeys(("sums", "scored_sums", "temperatures", "row_log_probs"), "*fp32")
SAMPLING_TYPES |= dict.fromkeys(("stride", "scored_stride", "width"), "i32")


def settings_of(module, kernel, dtype, aligned):
    """Its constants, the types of its arguments, and the options of a launch."""
    if module is experts_triton:
        return experts_settings(dtype, aligned)
    if module is paged_attention_triton:
        return attention_settings(kernel, dtype, aligned)
    if module is paged_schedule_triton:
        known = {"PAGE": 16, "MIN_DEPTH": 16, "KEYS": 32, "BLOCK": module.MIN_BLOCK}
        known |= {"SIZE": 9, "WINDOW": 0} if aligned else {"SIZE": 1, "WINDOW": 1024}
        return known, ATTENTION_TYPES, {"num_warps": module.NUM_WARPS}
    if module is sampling_triton:
        return {"MAX_ROWS": 8, "BLOCKS": 128, "BLOCK": module.BLOCK}, SAMPLING_TYPES, {"num_warps": module.NUM_WARPS}
    if module is drafts_triton:
        known = {"COUNT": 4 if aligned else 3, "PADDED_COUNT": 4, "MAX_MATCH": module.MAX_MATCH, "BLOCK": module.BLOCK}
        return known, DRAFTS_TYPES | {"width": "i32"}, {"num_warps": module.NUM_WARPS}
    if "norm" in kernel.__name__:
        known = module.norm_tile({"bf16": 2048, "fp16": 256, "fp32": 64}[dtype] if aligned else 5376)
        return known | {"TILES": module.NORM_TILES}, TYPES, {"num_warps": known["num_warps"]}
    known = {"BLOCK": module.BLOCK} | layers_triton.rotary_tile(128 if aligned else 80)
    known |= {"CAP": 30.0 * aligned}
    if module is convolution_triton:
        known |= {"TAPS": 4, "ROWS": module.ROWS, "TILES": module.TILES}
    return known, TYPES, {"num_warps": module.NUM_WARPS}


def attention_settings(kernel, dtype, aligned):
    """The largest tile of a launch, for a head size that depends on the case."""
    size = {"bf16": 128 if aligned else 256, "fp16": 64 if aligned else 128, "fp32": 64 if aligned else 256}[dtype]
    width = 4 if dtype == "fp32" else 2
    tile, module, run = default_tile(size, width, is_instinct=True), paged_attention_triton, 16 // width
    known = {"HEADS": 28, "KV_HEADS": 4, "GROUPED": 7, "HEAD_SIZE": size, "PAGE": 16, "QUERY_STRIDE": 36 * size}
    known |= {"KEYS": tile.keys, "ROWS": tile.max_rows, "QUERIES": 4}
    known |= {"SLOTS": module.MERGED_SLOTS, "AT_ONCE": module.MERGED_HEADS}
    if aligned:  # The layout of ROCM_ATTN, with a shared prompt.
        known |= {"KEY_STRIDES": (64 * size, run, 16 * size, 16 * run), "VALUE_STRIDES": (64 * size, 1, 16 * size, 16)}
        known |= {"KEY_RUN": run, "BUNDLE": 2, "WINDOW": 0}
    else:
        known |= dict.fromkeys(("KEY_STRIDES", "VALUE_STRIDES"), (128 * size, 8 * size, 2 * size, 1))
        known |= {"KEY_RUN": size, "BUNDLE": 1, "WINDOW": 1024}
    warps = module.MERGE_WARPS if kernel is module.merge_kernel else tile.num_warps
    return known, ATTENTION_TYPES, {"num_warps": warps, "num_stages": tile.num_stages}


def experts_settings(dtype, aligned):
    tile = (SMALL_TILES if dtype == "fp32" else INSTINCT_TILES).gate_up
    known = dict.fromkeys(("HIDDEN", "WIDTH"), 2048 if aligned else 2880) | {
        "EXPERTS": 128,
        "KEEPS": aligned,
        "IS_TRANSPOSED": aligned,
        "GATHERS": not aligned,
    }
    known |= dict.fromkeys(("INNER", "LENGTH", "HEIGHT"), 768 if aligned else 1408)
    known |= {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return known, EXPERTS_TYPES, {"num_warps": tile.num_warps, "num_stages": tile.num_stages}


def compile_kernel(module, kernel, architecture, dtype, aligned):
    known, types, options = settings_of(module, kernel, dtype, aligned)
    constants = {name: known[name] for name in kernel.arg_names if name in known}
    signature = {name: "constexpr" if name in known else types.get(name, f"*{dtype}") for name in kernel.arg_names}
    # As at a launch: pointers are always aligned, and the width is when it is a multiple of 16.
    divisible = [
        name for name, kind in signature.items() if kind.startswith("*") or (aligned and name in ("width", "count"))
    ]
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in divisible}
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("hip", architecture, 64), options)
    counts = ("vgpr_count", "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
    usage = {name: int(re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1]) for name in counts}
    return {"kernel": kernel.__name__, "architecture": architecture, "lds_bytes": compiled.metadata.shared, **usage}


if __name__ == "__main__":
    modules = (convolution_triton, drafts_triton, experts_triton, head_triton, layers_triton, paged_attention_triton)
    modules += (paged_schedule_triton, sampling_triton)
    kernels = [
        (module, member) for module in modules for name, member in vars(module).items() if name.endswith("_kernel")
    ]
    cases = itertools.product(kernels, ["gfx942", "gfx950"], ["bf16", "fp16", "fp32"], [True, False])
    print(json.dumps([compile_kernel(*kernel, *case) for kernel, *case in cases]))
