"""How many ranks and helper processes a job gets, and how its embedded Ray starts."""

import math

from amdllm.config.compose import flatten
from amdllm.config.workarounds import Workaround
from amdllm.hardware import masks
from amdllm.hardware.devices import family
from amdllm.planning.draft import ACTOR, ROLLOUT, Draft
from amdllm.planning.site import Site
from amdllm.problems import error, refusal, warning

GPUS, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"
RAY_INIT = "ray_kwargs.ray_init"
MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
ROLLOUT_SIZES = (f"{ROLLOUT}.tensor_model_parallel_size", f"{ROLLOUT}.data_parallel_size")
STORAGE = "transfer_queue.backend.SimpleStorage"
STORAGE_UNITS = f"{STORAGE}.num_data_storage_units"
VERL_HELPERS = 8  # verl's default for each kind of helper process.
CPUS_PER_RANK = 3  # What verl reserves from Ray.


def derive_layout(draft: Draft, site: Site) -> None:
    _derive_ranks(draft, site)
    helpers = min(max(min(node.cores for node in site.nodes) // 4, 1), VERL_HELPERS)
    if not site.embedded:
        reason = "The queue would otherwise wait for ever for a CPU on a head node that has none."
        draft.derive(f"{STORAGE}.required_node_resource", "GPU", reason)
    if spare := [cpus - _cpus_needed(draft[GPUS], storage_units=0) for cpus in _ray_cpus(draft, site)]:
        units = min(max(min(spare), 1) * len(spare), helpers)
        draft.derive(STORAGE_UNITS, units, "Each of the queue's storage units takes one of Ray's CPUs.")
    if helpers < VERL_HELPERS:
        reason = f"Each helper process imports torch, so verl's {VERL_HELPERS} of a kind start slowly on few cores."
        for key in ("reward.num_workers", f"{ROLLOUT}.agent.num_workers", *([] if spare else [STORAGE_UNITS])):
            draft.derive(key, helpers, reason)
        draft.derive("data.dataloader_num_workers", 0, reason)
    if site.embedded and not site.assumed:
        _derive_ray_resources(draft, site)
    _check_cpus(draft, site)


def ray_start_env(draft: Draft, site: Site, workarounds: list[Workaround]) -> dict[str, str | None]:
    """The changes to the shell's environment with which the embedded Ray starts. None means unset."""
    node, settle_masks = site.nodes[0], any(entry.name == "gpu_masks" for entry in workarounds)
    if not site.embedded:
        if settle_masks:
            _check_cluster_masks(draft, site)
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
        now = (
            f"{masks.HIP}={wanted[masks.HIP]}, the same GPUs" if wanted[masks.HIP] else "no mask, as that is every GPU"
        )
        fix = "none is needed; workarounds.gpu_masks=false leaves the masks alone"
        draft.problems.append(warning(f"In place of {given}, Ray starts with {now}.", fix=fix))
    return changes


def _derive_ranks(draft: Draft, site: Site) -> None:
    """The most GPUs that verl can split a mini-batch over, on the fewest nodes."""
    found = [
        (nodes, gpus)
        for gpus in range(1, max(site.gpus) + 1)
        for nodes in range(1, sum(count >= gpus for count in site.gpus) + 1)
        if all(not draft.is_given(key) or draft[key] == value for key, value in ((NODES, nodes), (GPUS, gpus)))
    ]
    if not found:
        asked = " x ".join(str(draft[key]) if draft.is_given(key) else "some" for key in (NODES, GPUS))
        message = f"The job asks for {asked} GPUs, and {' + '.join(map(str, site.gpus))} were found."
        raise refusal(message, NODES, GPUS, fix=f"leave out {NODES} and {GPUS} to use what is there")

    samples, group = draft[MINI_BATCH] * draft[f"{ROLLOUT}.n"], _fixed_group(draft)
    shards = draft[f"{ACTOR}.ulysses_sequence_parallel_size"] or 1
    found.sort(key=lambda layout: (math.prod(layout), layout[1]), reverse=True)
    most = found[0]
    even = [layout for layout in found if samples * shards % math.prod(layout) == 0 == math.prod(layout) % group]
    nodes, gpus = even[0] if even else most
    draft.derive(NODES, nodes, "The nodes that were found.")
    draft.derive(GPUS, gpus, "One rank on each node's CPUs." if site.platform == "cpu" else "The GPUs that were found.")

    offered = math.prod(most) if draft.is_given(GPUS) or draft.is_given(NODES) else sum(site.gpus)
    if math.prod(most) % group:
        why, fix = f"they work in groups of {group}", f"parallel sizes that divide {math.prod(most)}"
    elif samples * shards % math.prod(most):
        why = f"the {samples} samples of a mini-batch must split evenly"
        fix = f"make {MINI_BATCH} and data.train_batch_size multiples of {math.prod(most)}"
    else:
        why, fix = "verl takes the same number from each node", "give the nodes equal numbers of GPUs"
    if not even:
        draft.problems.append(error(f"{nodes} x {gpus} GPUs cannot be used, as {why}.", NODES, GPUS, fix=fix))
    elif nodes * gpus < offered:
        draft.problems.append(warning(f"Only {nodes * gpus} of {offered} GPUs are used, as {why}.", fix=fix))


def _fixed_group(draft: Draft) -> int:
    """What the number of ranks must be a multiple of. A size that a recipe interpolates adapts by itself."""
    raw = flatten(draft.config)
    rollout = [raw[key] for key in ROLLOUT_SIZES if draft.is_given(key) and type(raw.get(key)) is int]
    return math.lcm(math.prod(rollout) or 1, draft[f"{ACTOR}.ulysses_sequence_parallel_size"] or 1)


def _derive_ray_resources(draft: Draft, site: Site) -> None:
    if site.nodes[0].cores < (needed := _cpus_needed(site.gpus[0], draft[STORAGE_UNITS])):
        draft.derive(f"{RAY_INIT}.num_cpus", needed, "With fewer logical CPUs, verl waits for ever to be placed.")
    if site.platform == "cpu":
        draft.derive(f"{RAY_INIT}.num_gpus", site.gpus[0], "verl places each rank on one of Ray's logical GPUs.")


def _ray_cpus(draft: Draft, site: Site) -> list[int]:
    """Of each node, where they are already fixed."""
    if site.embedded:
        return [draft[f"{RAY_INIT}.num_cpus"]] if draft[f"{RAY_INIT}.num_cpus"] else []
    return [node.ray_cpus for node in site.nodes if node.ray_gpus >= draft[GPUS]]


def _cpus_needed(ranks: int, storage_units: int) -> int:
    """On one node: its ranks, the transfer queue's controller and storage, and one to schedule other actors on."""
    return CPUS_PER_RANK * ranks + 1 + storage_units + 1


def _check_cpus(draft: Draft, site: Site) -> None:
    needed = _cpus_needed(draft[GPUS], math.ceil(draft[STORAGE_UNITS] / len(site.nodes)))
    if (cpus := min(_ray_cpus(draft, site), default=needed)) < needed:
        fix = f"{RAY_INIT}.num_cpus={needed}" if site.embedded else f"start each node with --num-cpus={needed}"
        draft.problems.append(error(f"verl needs {needed} of Ray's CPUs on a node, and has {cpus}.", fix=fix))


def _check_cluster_masks(draft: Draft, site: Site) -> None:
    for node in site.nodes:
        if not masks.ray_counts_rightly(node.env, node.installed_gpus):
            allowed = masks.masks_for_ray(node.env, node.installed_gpus)[masks.HIP]
            message = f"Ray on {node.name} started with a {masks.CUDA} or {masks.ROCR} that verl cannot work under."
            draft.problems.append(error(message, fix=f"unset both and restart that node with {masks.HIP}={allowed}"))
