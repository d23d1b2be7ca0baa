"""What all arms share: the machine, the model and the data."""

import argparse
import hashlib
import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet

from amdllm.core.files import replacing
from benchmarks.step.recorded import Replayed, read_groups
from benchmarks.step.workloads import TINY_WORKLOADS, WORKLOADS, Workload

TINY_WORDS = [f"w{number}" for number in range(200)]
TINY_MODELS = {
    "qwen-1.5b": {},
    "qwen3-30b": {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    },
}  # fmt: skip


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

    def model(self, architecture: str) -> Path:
        if self.on_cpu:
            return self.folder / f"tiny-{architecture}"
        return self.folder / (f"qwen3-30b-{self.expert_layers}-layers" if architecture == "qwen3-30b" else architecture)

    def data(self, workload: Workload) -> Path:
        model = self.model(workload.architecture).name
        return self.folder / f"{model}-{workload.name}-{workload.prompts}x{self.steps}.parquet"

    def prepare(self, name: str, given: argparse.Namespace) -> Workload:
        """Write those inputs of the named workload that the folder lacks."""
        from transformers import AutoTokenizer

        scripted = (TINY_WORKLOADS if self.on_cpu else WORKLOADS).get(name)
        if not (scripted or given.responses):
            raise SystemExit(f"Workload {name} replays recorded responses: give --responses.")
        architecture = scripted.architecture if scripted else Replayed.architecture
        if not self.model(architecture).exists():
            self._write_model(architecture, given.tokenizer)
        tokenizer = AutoTokenizer.from_pretrained(self.model(architecture))
        workload = scripted or Replayed.of(
            f"replayed-{digest(given.responses.read_bytes())}", read_groups(given.responses, tokenizer)
        )
        if not self.data(workload).exists():
            questions = TINY_WORDS if self.on_cpu or not scripted else _questions(given.data)
            rows = [workload.row(index, questions, tokenizer) for index in range(workload.prompts * self.steps)]
            with replacing(self.data(workload)) as file:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        return workload

    def _write_model(self, architecture: str, tokenizer_name: str | None) -> None:
        from amdllm.models.tiny import write_tiny_model
        from benchmarks.random_model import write_random_model

        if not (self.on_cpu or tokenizer_name):
            raise SystemExit(f"{self.folder} lacks the model: give --tokenizer.")
        with replacing(self.model(architecture)) as folder:
            if self.on_cpu:
                write_tiny_model(folder, TINY_WORDS, TINY_MODELS[architecture] | {"max_position_embeddings": 32768})
            else:
                layers = self.expert_layers if architecture == "qwen3-30b" else None
                write_random_model(folder, architecture, tokenizer_name, layers)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def shared_arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--data", type=Path, help="GSM8K's training file, as JSON Lines")
    parser.add_argument("--responses", type=Path, help="for `long`: JSON Lines of a `prompt` and its `responses`")
    parser.add_argument("--tokenizer", help="as for random_model.py")
    parser.add_argument("--cpu", action="store_true", help="a tiny model and tiny workloads, without a GPU")
    parser.add_argument("--steps", type=positive, default=3, help="timed steps, after one that warms up")
    parser.add_argument(
        "--stock", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of the best stock"
    )
    parser.add_argument("--amdllm", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of amdllm")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _questions(gsm8k: Path | None) -> list[str]:
    if not gsm8k:
        raise SystemExit("The folder lacks the prompts: give --data.")
    return [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
