"""Time a training command and follow the memory of all its processes.

python benchmarks/demo.py +recipe=grpo_tiny
"""

import sys
import time
from contextlib import suppress

import psutil

SAMPLE_EVERY_S = 2


def proportional_bytes(root: psutil.Process) -> int:
    """PSS, which counts a page shared by several processes once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


if __name__ == "__main__":
    start, peak = time.monotonic(), 0
    run = psutil.Popen([sys.executable, "-m", "amdllm.train", *sys.argv[1:]])
    while run.poll() is None:
        peak = max(peak, proportional_bytes(run))
        with suppress(psutil.TimeoutExpired):
            run.wait(SAMPLE_EVERY_S)
    print(f"{time.monotonic() - start:.0f} s, peak PSS {peak / 2**30:.2f} GiB, {psutil.cpu_count()} cores")
    sys.exit(run.wait())
