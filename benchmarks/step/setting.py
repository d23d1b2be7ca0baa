"""What all arms share: the machine, the model and the data."""

import argparse
import hashlib
import json
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from amdllm.core.files import replacing
from benchmarks.step.workloads import TINY_WORKLOADS, WORKLOADS, Workload

TINY_WORDS = [f"w{number}" for number in range(200)]
TINY_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Machine:
    identity: str
    hardware: str
    gpu_gib: float | None  # None on a CPU.

    @classmethod
    def find(cls, on_cpu: bool) -> "Machine":
        cores = f"{len(os.sched_getaffinity(0))} cores"
        if on_cpu:
            return cls(digest(platform.node()), f"CPU, {cores}", None)
        import torch

        if not torch.cuda.is_available():
            raise SystemExit("There is no GPU. --cpu runs a tiny model without one.")
        gpu = torch.cuda.get_device_properties(0)
        return cls(digest(platform.node(), str(gpu.uuid)), f"{gpu.name}, {cores}", gpu.total_memory / 2**30)


@dataclass(frozen=True)
class Setting:
    folder: Path
    machine: Machine
    steps: int  # With the first, which warms up.

    @property
    def on_cpu(self) -> bool:
        return self.machine.gpu_gib is None

    @property
    def expert_layers(self) -> int:
        """The layers of Qwen3-30B-A3B that one GPU can train."""
        return 5 if (self.machine.gpu_gib or 0) >= 100 else 3

    def model(self, workload: Workload) -> Path:
        if self.on_cpu:
            return self.folder / ("tiny-moe" if workload.has_experts else "tiny")
        return self.folder / (f"qwen3-30b-{self.expert_layers}-layers" if workload.has_experts else "qwen-1.5b")

    @property
    def workloads(self) -> dict[str, Workload]:
        return TINY_WORKLOADS if self.on_cpu else WORKLOADS

    def data(self, workload: Workload) -> Path:
        return self.folder / f"{self.model(workload).name}-{workload.name}-{workload.prompts}x{self.steps}.parquet"

    def write_inputs(self, names: Iterable[str], gsm8k: Path | None, tokenizer_name: str | None) -> None:
        """Write those inputs of the named workloads that the folder lacks."""
        for workload in (self.workloads[name] for name in names):
            has_model, has_rows = self.model(workload).exists(), self.data(workload).exists()
            if not (self.on_cpu or ((has_rows or gsm8k) and (has_model or tokenizer_name))):
                raise SystemExit(f"{self.folder} lacks the model or the prompts: give --data and --tokenizer.")
            if not has_model:
                self._write_model(workload, tokenizer_name)
            if not has_rows:
                self._write_rows(workload, TINY_WORDS if self.on_cpu else _questions(gsm8k))

    def _write_model(self, workload: Workload, tokenizer_name: str) -> None:
        from amdllm.models.tiny import write_tiny_model
        from benchmarks.random_model import write_random_model

        with replacing(self.model(workload)) as folder:
            if self.on_cpu:
                write_tiny_model(folder, TINY_WORDS, TINY_EXPERTS if workload.has_experts else {})
            elif workload.has_experts:
                write_random_model(folder, "qwen3-30b", tokenizer_name, self.expert_layers)
            else:
                write_random_model(folder, "qwen-1.5b", tokenizer_name)

    def _write_rows(self, workload: Workload, questions: list[str]) -> None:
        import pyarrow
        import pyarrow.parquet
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model(workload))
        rows = [workload.row(index, questions, tokenizer) for index in range(workload.prompts * self.steps)]
        with replacing(self.data(workload)) as file:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def shared_arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--data", type=Path, help="GSM8K's training file, as JSON Lines")
    parser.add_argument("--tokenizer", help="as for random_model.py")
    parser.add_argument("--cpu", action="store_true", help="a tiny model and tiny workloads, without a GPU")
    parser.add_argument("--steps", type=_positive, default=3, help="timed steps, after one that warms up")
    parser.add_argument(
        "--stock", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of the best stock"
    )
    parser.add_argument("--amdllm", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of amdllm")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _questions(gsm8k: Path) -> list[str]:
    return [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
