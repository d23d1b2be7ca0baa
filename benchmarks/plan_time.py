"""The wall time of `amdllm plan`, from the start of Python to its end.

    python benchmarks/plan_time.py +recipe=grpo_qwen platform=mi300x model=FOLDER data.train_files=...

The first plan has an empty cache, so it reads the data and rehearses the reward. The others find both cached.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

RUNS = 9


def seconds(cache: str) -> float:
    command, began = [sys.executable, "-m", "amdllm.plan", *sys.argv[1:]], time.monotonic()
    subprocess.run(command, env=os.environ | {"AMDLLM_CACHE": cache}, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        first, *later = (seconds(folder) for _ in range(RUNS + 1))
    print(f"first {first:.1f} s; then {median(later):.2f} s ({min(later):.2f} to {max(later):.2f} over {RUNS} runs)")
