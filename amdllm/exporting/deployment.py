"""Files for other servers and clients: Triton Inference Server's model repository, and ROCm-RAG's settings."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from amdllm.config.serving_keys import API_KEY
from amdllm.problems import refusal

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


@dataclass(frozen=True)
class Address:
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


def safe_name(text: str) -> str:
    """For a folder, a URL and an unquoted variable alike."""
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
