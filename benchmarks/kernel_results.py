"""benchmarks/results/kernels.json, to which each benchmark of a kernel adds its figures."""

import json
import shlex
from importlib.metadata import version
from pathlib import Path

import torch

RESULTS = Path(__file__).with_name("results") / "kernels.json"


def add_results(argv: list[str], figures: dict) -> None:
    """`argv` begins with the benchmark's module. Its figures replace its earlier ones, and the others' stay."""
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | figures
    runs = results.setdefault("runs", {})
    runs[argv[0]] = {
        "hardware": torch.cuda.get_device_name(),
        "command": shlex.join(["python", "-m", *argv]),
        "versions": {package: version(package) for package in ("torch", "triton", "transformers")},
    }
    for key in ("hardware", "command"):
        results[key] = "; ".join(dict.fromkeys(run[key] for run in runs.values()))
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
