"""What a log of vLLM or SGLang says about tuned files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from amdllm.tuned.gemm.proof import GemmFindings
from amdllm.tuned.text import open_log, plain

_NEW_RECORD = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR)\b|^\[\d{4}-|^\s*$")
_HIT = re.compile(
    r"Using configuration from (.+?\.json) for MoE layer|(?:Using|and use) MoE kernel config from (.+?\.json)"
)
_MISS = re.compile(r"Using default MoE (kernel )?config\..*?Config file not found at (.+)")
_MISSED_PATH = re.compile(r"[^\s,'\[].*?\.json")
_BACKEND = re.compile(r"Using '?([\w ]+?)'? \w+ MoE backend(?: out of|\.)")
_VERSION = re.compile(r"(?:vLLM API server version |LLM engine \(v)(\d[\w.+]*)")
_LONGEST_WRAP = 4


@dataclass(frozen=True)
class Miss:
    """The paths that were tried, in order."""

    paths: tuple[PurePosixPath, ...]
    engine: str


@dataclass
class Findings:
    """Each finding once, in the order in which it first appeared."""

    hits: dict[PurePosixPath, None] = field(default_factory=dict)
    misses: dict[Miss, None] = field(default_factory=dict)
    backends: dict[str, None] = field(default_factory=dict)
    vllm_version: str | None = None
    shows_info: bool = False
    gemms: GemmFindings = field(default_factory=GemmFindings)


def read_logs(paths: Iterable[Path], skip_bytes: int = 0) -> Findings:
    """`skip_bytes` leaves out what an earlier start wrote to the same log."""
    findings = Findings()
    for path in paths:
        with open_log(path, "give the log of vLLM or SGLang, plain or gzipped", skip_bytes) as lines:
            for record in _records(map(plain, lines), findings):
                _note(record, findings)
    return findings


def _records(lines: Iterable[str], findings: Findings) -> Iterator[str]:
    """The messages that may matter, each joined again if it was wrapped when someone pasted it."""
    held: list[str] = []
    for line in lines:
        findings.gemms.note(line)
        findings.shows_info = findings.shows_info or bool(re.search(r"\bINFO (\d\d-\d\d |\[)", line))
        begins = "Using " in line or "Fallback to triton" in line or "vLLM API" in line or "LLM engine" in line
        if held and not begins and len(held) < _LONGEST_WRAP and not _NEW_RECORD.search(line):
            held.append(line.strip())
            continue
        if held:
            yield " ".join(held)
        held = [line.strip()] if begins else []
    if held:
        yield " ".join(held)


def _note(record: str, findings: Findings) -> None:
    if hit := _HIT.search(record):
        findings.hits[PurePosixPath(hit[1] or hit[2])] = None
    elif (miss := _MISS.search(record)) and (paths := _MISSED_PATH.findall(miss[2])):
        findings.misses[Miss(tuple(map(PurePosixPath, paths[:2])), "SGLang" if miss[1] else "vLLM")] = None
    elif backend := _BACKEND.search(record):
        findings.backends[backend[1]] = None
    elif version := _VERSION.search(record):
        findings.vllm_version = version[1]
