"""The GPU masks with which Ray starts, or has started."""

from collections.abc import Iterator, Sequence

from amdllm.config.workarounds import Workaround
from amdllm.hardware import masks
from amdllm.hardware.devices import family
from amdllm.hardware.node import Node
from amdllm.planning.draft import Draft
from amdllm.planning.site import Site
from amdllm.problems import Problem, error, warning


def ray_start_env(draft: Draft, site: Site, workarounds: list[Workaround]) -> dict[str, str | None]:
    """The changes to the shell's environment with which the embedded Ray starts. None means unset."""
    node, settle_masks = site.nodes[0], any(entry.name == "gpu_masks" for entry in workarounds)
    if not site.embedded:
        if settle_masks:
            draft.problems += mask_problems(site.nodes)
        return {}
    if site.platform == "cpu":
        # Ray hands out whatever the mask lists, and no GPU answers to a negative number.
        mask = masks.HIP if family(node.platform) == "rocm" else masks.CUDA
        return dict.fromkeys(masks.MASKS) | {mask: ",".join(str(-1 - rank) for rank in range(site.gpus[0]))}
    if not settle_masks:
        return {}
    wanted = masks.masks_for_ray(node.env, node.installed_gpus)
    changes = {name: value for name, value in wanted.items() if node.env.get(name) != value}
    if changes:
        given = " ".join(f"{name}={node.env[name]}" for name in masks.MASKS if name in node.env)
        subset = wanted[masks.HIP]
        now = f"{masks.HIP}={subset}, the same GPUs" if subset else "no mask, as that is every GPU"
        fix = "none is needed; workarounds.gpu_masks=false leaves the masks alone"
        draft.problems.append(warning(f"In place of {given}, Ray starts with {now}.", fix=fix))
    return changes


def mask_problems(nodes: Sequence[Node]) -> Iterator[Problem]:
    for node in nodes:
        if not masks.ray_counts_rightly(node.env, node.installed_gpus):
            allowed = masks.masks_for_ray(node.env, node.installed_gpus)[masks.HIP]
            message = f"Ray on {node.name} started with a {masks.CUDA} or {masks.ROCR} that verl cannot work under."
            yield error(message, fix=f"unset both and restart that node with {masks.HIP}={allowed}")
