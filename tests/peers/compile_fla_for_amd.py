"""Compile the kernels that flash-linear-attention launches for our delta rule, and print each one's LDS as JSON.

No GPU is used and no kernel runs: Triton's driver is a stand-in that names the architecture in the first argument.
"""

import json
import math
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from amdllm.kernels.gated_delta import library_rule

architecture, lds_limit = sys.argv[1], int(sys.argv[2])
lds_bytes, launch = {}, JITFunction.run


def only_compile(kernel, *args, warmup, **kwargs):
    compiled = launch(kernel, *args, warmup=True, **kwargs)
    lds_bytes[kernel.__name__] = compiled.metadata.shared
    return compiled


def first_that_fits(tuner, *args, config, **kwargs):
    """In place of a timing. On a GPU too, the tuner passes over a config that needs too much LDS."""
    if getattr(tuner, "fitted", None) is tuner.nargs:
        return [math.inf]
    if tuner.fn.run(*args, **kwargs, **config.all_kwargs()).metadata.shared > lds_limit:
        return [math.inf]
    tuner.fitted = tuner.nargs
    return [0.0]


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", architecture, 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": lds_limit}),
    )
)
JITFunction.run, Autotuner._bench, Autotuner.check_disk_cache = only_compile, first_that_fits, lambda *a: a[-1]()
torch.cuda.device_count = lambda: 1

heads, width, lengths = 16, 128, (100, 156)  # Qwen3.5-2B's layer.
for initial in None, torch.zeros(len(lengths), heads, width, width, requires_grad=True):
    inputs = [torch.zeros(sum(lengths), heads, width, dtype=torch.bfloat16) for _ in range(3)]
    inputs += [torch.zeros(sum(lengths), heads), torch.zeros(sum(lengths), heads, dtype=torch.bfloat16)]
    output, final = library_rule([each.requires_grad_() for each in inputs], lengths, initial)
    (output.sum() + final.sum()).backward()
print(json.dumps(lds_bytes))
