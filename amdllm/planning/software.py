"""The packages on the nodes: present, tested and alike."""

from collections.abc import Iterable, Iterator, Sequence

from amdllm.config.workarounds import version_is_in
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node
from amdllm.problems import Problem, error, warning

TESTED = {"python": ">=3.11,<3.13", "verl": ">=0.9.0,<=0.9.1", "ray": "==2.58.*", "vllm": ">=0.24.0,<=0.27.0"}
# Nodes exchange these packages' pickles and collectives.
MUST_AGREE = ("amdllm", "ray", "torch", "verl", "transformers", "vllm", "sglang")


def software_problems(
    nodes: Sequence[Node], platform: str, needed: Iterable[str], tested: Iterable[str]
) -> list[Problem]:
    return list(dict.fromkeys(problem for node in nodes for problem in _on_node(node, platform, needed, tested)))


def disagreements(nodes: Sequence[Node]) -> Iterator[Problem]:
    for package in sorted({package for node in nodes for package in node.versions}):
        by_version: dict[str, list[str]] = {}
        for node in nodes:
            if package in node.versions:
                by_version.setdefault(node.versions[package], []).append(node.name)
        if len(by_version) > 1:
            listed = "; ".join(f"{version} on {', '.join(names)}" for version, names in by_version.items())
            report = error if package in MUST_AGREE else warning
            yield report(f"The nodes differ in {package}: {listed}.", fix="start every node from the same image")


def _on_node(node: Node, platform: str, needed: Iterable[str], tested: Iterable[str]) -> Iterator[Problem]:
    for package in needed:
        if package not in node.versions:
            yield error(f"{package} is not installed on {node.name}.", fix="install it there (docs/install.md)")
    if platform != "cpu" and node.versions.get("torch", "").endswith("+cpu"):
        yield error(f"The torch on {node.name} is a CPU build.", "platform", fix="install a GPU build, or platform=cpu")
    if family(platform) == "rocm" and "amdsmi" not in node.versions:
        message = f"amdsmi is not installed on {node.name}. Without it, Ray and vLLM find no GPU."
        yield error(message, fix="pip install /opt/rocm/share/amd_smi")
    for package in tested:
        version, wanted = node.versions.get(package), TESTED.get(package)
        if version and wanted and not version_is_in(version, wanted):
            yield warning(f"{package} {version} is outside the tested range.", fix=f"use {package}{wanted}")
