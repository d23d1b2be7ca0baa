"""Make the model folders that a plan calls for."""

from pathlib import Path

import ray

from amdllm.cluster.survey import on_nodes
from amdllm.data.tiny import WORDS
from amdllm.files import replacing
from amdllm.models.overlay import local_folder, write_overlay
from amdllm.models.tiny import write_tiny_model
from amdllm.planning.models import TINY, StagedModel
from amdllm.problems import refusal


def stage_models(models: dict[Path, StagedModel]) -> None:
    for target, model in models.items():
        with replacing(target) as folder:
            if model.source == TINY:
                write_tiny_model(folder, WORDS)
            else:
                write_overlay(folder, _fetch_on_every_node(model.source), model.changes)


def _fetch_on_every_node(model: str) -> Path:
    """The overlay is shared but its links are not: each node must have the weights at the same path."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    folders = set(on_nodes(nodes, local_folder, model))
    if len(folders) > 1:
        message = f"The nodes keep {model} at different paths: {', '.join(sorted(map(str, folders)))}."
        raise refusal(message, "model", fix="give every node the same HF_HOME, or put the model on shared storage")
    return folders.pop()
