"""A folder of tuned files, with the evidence that a tuning run left beside it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from amdllm.problems import first_line, refusal
from amdllm.tuned.gemm.table import GemmTable
from amdllm.tuned.names import is_tuned_name
from amdllm.tuned.tables import Table, read_table, table_text

CONFIGS, EVIDENCE = "configs", "evidence.json"
EVIDENCE_FORMAT = 1
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
COPY_PREFIX = "amdllm-tuned-"


@dataclass(frozen=True)
class TunedFolder:
    path: Path
    configs: Path  # Where the MoE files themselves are.
    tables: dict[str, Table]
    evidence: dict[str, dict[str, Any]]  # By file name.
    gemms: GemmTable | None

    @classmethod
    def read(cls, named: str | Path, key: str) -> "TunedFolder":
        """`named` is a tuning run, or any folder of vLLM's MoE files or with a table of GEMMs."""
        path = Path(named).expanduser().resolve()
        if not path.is_dir():
            raise refusal(f"{path} is not a folder.", key, fix=f"{key}=THE_RUN_FOLDER_OF_AMDLLM_TUNE")
        configs, gemms = path / CONFIGS if (path / CONFIGS).is_dir() else path, GemmTable.find(path)
        tables = {file.name: read_table(file) for file in sorted(configs.iterdir()) if is_tuned_name(file.name)}
        if not tables and not gemms:
            message = f"{configs} holds no file named like E=128,N=768,device_name=....json, and no table of GEMMs."
            raise refusal(message, key, fix="let `amdllm tune` finish: the same run.dir resumes it")
        return cls(path, configs, tables, read_evidence(configs.parent / EVIDENCE) if tables else {}, gemms)

    @cached_property
    def copy_prefix(self) -> str:
        """A node's copy is named after its content, so that a log proves which files were meant."""
        content = json.dumps({name: table_text(table) for name, table in self.tables.items()})
        return f"{COPY_PREFIX}{hashlib.sha256(content.encode()).hexdigest()[:12]}-"

    def staleness(self, versions: Mapping[str, str]) -> Iterator[str]:
        """Which tile wins depends on the compiler and the kernel, and vLLM checks neither when it loads a file."""
        for name, evidence in self.evidence.items():
            changes = [
                f"{package} {then}, not {versions[package]}"
                for package, then in evidence["versions"].items()
                if package in ("triton", "vllm") and then and _differs(then, versions.get(package))
            ]
            if changes and name in self.tables:
                yield f"{name} is stale: it was tuned with {' and '.join(changes)}."


def _differs(then: str, now: str | None) -> bool:
    """A vendor's mark after the + counts only if both have one, as some sources leave it out."""
    if now is None or now == "unknown":
        return False
    return then != now if "+" in then and "+" in now else then.partition("+")[0] != now.partition("+")[0]


def read_evidence(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == EVIDENCE_FORMAT:
            return {entry["file"]: entry for entry in content["files"]}
    except (OSError, ValueError, KeyError, TypeError) as cause:
        message = f"{path} cannot be read: {first_line(cause)}"
        raise refusal(message, fix="`amdllm tune` with the same run.dir writes it again") from None
    raise refusal(f"{path} is not in format {EVIDENCE_FORMAT}.", fix="upgrade amdllm")
