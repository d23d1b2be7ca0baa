"""The time and peak memory of `amdllm shapes --json` on logs of 1 GB. It needs no GPU.

    python benchmarks/read_shapes.py [--gb 1] [--folder /tmp]

The logs are made up, in the libraries' formats. Each is written, read by the command in a process of its own, and
removed. The calls that the command reports must equal those written.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS = [(1280, 5120), (5120, 1024), (6400, 5120), (5120, 3200)]


def hipblaslt(tokens, n, k):
    return (
        f"hipblaslt-bench --api_method c -m {n} -n {tokens} -k {k} --lda {k} --ldb {k} --ldc {n} --ldd {n}  "
        "--stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0  --alpha 1.000000 --beta 0.000000 --transA T --transB N "
        "--batch_count 1  --a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r "
        f"--bias_type f32_r   --compute_type f32_r --algo_method index --solution_index {(n + tokens) % 997}\n"
    )


def engine_step(draw):
    """64 layers at one token count."""
    tokens = draw.randint(1, 512)
    return 256, 64 * "".join(hipblaslt(tokens, *layer) for layer in LAYERS)


def tunableop_step(draw):
    tokens, start = draw.randint(1, 512), "missing params_signature, returning null ResultEntry for "
    keys = (f"GemmTunableOp_BFloat16_TN,tn_{n}_{tokens}_{k}_ld_{k}_{k}_{n}" for n, k in LAYERS)
    return 256, 64 * "".join(f"{start}{key}\nno result, using default\n" for key in keys)


def unlike_lines(draw):
    """The worst case: 131,072 shapes in no order, with Ray's coloured prefixes and other messages between them."""
    prefix = f"\x1b[36m(WorkerDict pid={draw.randrange(10**6)})\x1b[0m "
    other = f"{prefix}INFO 12-18 06:00:04 [loggers.py:123] Avg generation throughput: {draw.random():.6f} tokens/s\n"
    return 1, prefix + hipblaslt(draw.randint(1, 32768), *draw.choice(LAYERS)) + other


CASES = {
    "hipBLASLt": (engine_step, open),
    "hipBLASLt, gzipped": (engine_step, lambda path, mode: gzip.open(path, mode, compresslevel=1)),  # noqa: SIM115
    "TunableOp": (tunableop_step, open),
    "no two lines alike": (unlike_lines, open),
}


def measure(name, log, size):
    (write, opener), draw, written, calls = CASES[name], random.Random(0), 0, 0
    with opener(log, "wt") as file:
        while written < size:
            count, text = write(draw)
            written, calls = written + file.write(text), calls + count
    with log.with_suffix(".json").open("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "amdllm.shapes", log, "--json"], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        output.seek(0)
        counts = [entry["calls"] for entry in json.load(output)]
    assert status == 0 and sum(counts) == calls
    figures = f"{wall_s:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
    print(f"{name}: {calls:,} calls of {len(counts):,} shapes in {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--folder")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for case in arguments.cases:
            measure(case, Path(folder, "gemms.log"), arguments.gb * 1e9)
