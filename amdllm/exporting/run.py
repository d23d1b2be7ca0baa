"""Write the folder of an export: the model, its card, and files for Triton Inference Server and ROCm-RAG."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from amdllm import __version__
from amdllm.core.files import MODEL_FILES, updating
from amdllm.core.problems import RunFailure, first_line, reading_fault, refusal
from amdllm.core.secrets import API_KEY
from amdllm.exporting.card import model_card
from amdllm.exporting.plan import TrainedRun, WeightSource
from amdllm.exporting.weights import write_adapter, write_model

TRITON, RAG = "triton", "rocm-rag.env"
TRITON_CONFIG = """\
# Needs the vLLM back end, which fills in the inputs and outputs. AMD's prebuilt images do not have it.
backend: "vllm"
instance_group [
  {
    count: 1
    kind: KIND_MODEL
  }
]
"""
_UNSAFE = re.compile(r"^[.-]+|[^A-Za-z0-9_.-]+")
EXPORT_FILE, EXPORT_FORMAT = "export.json", 1
EARLIER_FILES = (*(f"model/{name}" for name in MODEL_FILES), f"{TRITON}/*/config.pbtxt", f"{TRITON}/*/1/model.json")
ANOTHER_OUT = "--out ANOTHER_FOLDER"


@dataclass(frozen=True)
class Address:
    """Where ROCm-RAG finds the served model."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            is_plain = parts.path.rstrip("/") in ("", "/v1") and not (parts.username or parts.query)
            if parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", parts.hostname or "") and is_plain:
                host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else str(parts.hostname)
                return cls(parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80))
        except ValueError:
            pass
        message = "ROCm-RAG takes only a scheme, a host and a port, and adds /v1 itself."
        raise refusal(message, "--url", fix="--url http://HOST:8000")


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `export`, with their defaults filled in."""

    out: Path
    name: str
    dtype: str
    tp: int
    address: Address
    may_replace: bool
    is_adapter: bool = False

    def check(self) -> None:
        if self.name != safe_name(self.name):
            message = "A name has only letters, digits, _, . and -, as Triton makes a folder and a URL of it."
            raise refusal(message, "--name", fix=f"--name {safe_name(self.name)}")
        if self.tp < 1:
            raise refusal(f"{self.tp} is not a number of GPUs.", "--tp", fix="--tp 1 or more")
        try:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            found = {path.name for path in self.out.iterdir()} if self.out.exists() else set()
        except OSError as cause:
            raise refusal(f"{self.out} cannot be used: {reading_fault(cause)}.", "--out", fix=ANOTHER_OUT) from None
        if found and EXPORT_FILE not in found:
            message = f"{self.out} holds {min(found)}, which no export wrote."
            raise refusal(message, "--out", fix=ANOTHER_OUT)
        if found and not self.may_replace:
            raise refusal(f"{self.out} holds an earlier export.", "--out", fix=f"--force, or {ANOTHER_OUT}")


def write_export(run: TrainedRun, source: WeightSource, order: ExportOptions) -> dict[str, Any]:
    record = {"format": EXPORT_FORMAT, "amdllm": __version__, "run": str(run.path), "source": str(source.folder)}
    record |= {"step": source.step, "dtype": order.dtype, "name": order.name}
    weights = "adapter" if order.is_adapter else "model"
    written = {weights: weights} | ({} if order.is_adapter else {"triton": TRITON, "rag": RAG})
    try:
        with updating(order.out, EARLIER_FILES) as folder:
            (write_adapter if order.is_adapter else write_model)(run, source, order.dtype, folder / weights)
            card = model_card(run, order.name, source.step, order.dtype, order.is_adapter)
            (folder / weights / "README.md").write_text(card, encoding="utf-8")
            if not order.is_adapter:
                write_triton_repository(folder / TRITON, order.name, order.out / "model", order.dtype, order.tp)
                (folder / RAG).write_text(rag_settings(order.name, order.address))
            (folder / EXPORT_FILE).write_text(json.dumps(record, indent=2) + "\n")
    except OSError as cause:
        raise RunFailure(f"{order.out} could not be written: {first_line(cause)}") from None
    return record | {name: str(order.out / path) for name, path in written.items()}


def safe_name(text: str) -> str:
    """Make a name that is safe in a folder, a URL and an unquoted shell variable."""
    return _UNSAFE.sub("-", text).strip("-") or "model"


def write_triton_repository(root: Path, name: str, model: Path, dtype: str, tp: int) -> None:
    engine = {"model": str(model), "dtype": dtype, "tensor_parallel_size": tp, "gpu_memory_utilization": 0.9}
    (version := root / name / "1").mkdir(parents=True)
    (version / "model.json").write_text(json.dumps(engine, indent=2) + "\n")
    (root / name / "config.pbtxt").write_text(TRITON_CONFIG)


def rag_settings(name: str, address: Address) -> str:
    return f"""\
# In place of the same lines in ROCm-RAG's default.env. If the server has a key, OPENAI_API_KEY must be its {API_KEY}.
ROCM_RAG_USE_EXAMPLE_LLM=False
ROCM_RAG_LLM_API_BASE_URL={address.scheme}://{address.host}
ROCM_RAG_LLM_API_PORT={address.port}
ROCM_RAG_LLM_MODEL={name}
"""
