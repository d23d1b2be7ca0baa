"""How many ranks and helper processes a job gets, and whether Ray can place them."""

import math
from dataclasses import dataclass

from amdllm.core.planning.draft import GPUS, NODES, REWARD_MODEL, ROLLOUT, Draft
from amdllm.core.planning.resources import RAY_INIT, Resources, cpus_needed
from amdllm.core.problems import error, refusal, warning
from amdllm.rl.config import wanted_parts
from amdllm.rl.planning.batches import MINI_BATCH, SAMPLES
from amdllm.rl.planning.parallel import DP, TP, group_size, replica_fits, roles

STORAGE = "transfer_queue.backend.SimpleStorage"
STORAGE_UNITS = f"{STORAGE}.num_data_storage_units"
VERL_HELPERS = 8  # verl's default for each kind of helper process.


@dataclass(frozen=True)
class Pool:
    """A resource pool of verl's: GPUs that a job needs beside the trainer's."""

    purpose: str
    section: str
    nodes: int
    gpus: int


def derive_layout(draft: Draft, resources: Resources) -> None:
    _derive_ranks(draft, resources, _left_for_trainer(draft, resources))
    helpers = min(max(min(node.cores for node in resources.nodes) // 4, 1), VERL_HELPERS)
    if not resources.embedded:
        reason = "The queue would otherwise wait for ever for a CPU on a head node that has none."
        draft.derive(f"{STORAGE}.required_node_resource", "GPU", reason)
    if spare := [cpus - cpus_needed(draft[GPUS], storage_units=0) for cpus in _ray_cpus(draft, resources)]:
        units = min(max(min(spare), 1) * len(spare), helpers)
        draft.derive(STORAGE_UNITS, units, "Each of the queue's storage units takes one of Ray's CPUs.")
    if helpers < VERL_HELPERS:
        agents = f"{ROLLOUT}.agent.num_workers"
        reason = f"Each helper process imports torch, so verl's {VERL_HELPERS} of a kind start slowly on few cores."
        for key in ("reward.num_workers", agents, *([] if spare else [STORAGE_UNITS])):
            draft.derive(key, helpers, reason)
        draft.derive("data.dataloader_num_workers", 0, reason)
        if resources.platform != "cpu" and "quick_steps" in wanted_parts(draft["tuned_path"]):
            draft.derive(agents, min(2 * helpers, VERL_HELPERS), "With fewer agent workers, the GPU waits for them.")
    if resources.embedded and not resources.assumed:
        _derive_ray_resources(draft, resources)
    _check_free_resources(draft, resources)


def likely_ranks(draft: Draft, resources: Resources) -> int:
    gpus = min(draft[GPUS], max(resources.gpus)) if draft.is_given(GPUS) else max(resources.gpus)
    return gpus * (min(draft[NODES], len(resources.gpus)) if draft.is_given(NODES) else len(resources.gpus))


def other_pools(draft: Draft, resources: Resources) -> list[Pool]:
    wanted = {
        ("the separate rollout", ROLLOUT): draft["trainer.v1.trainer_mode"] == "separate_async",
        ("the reward model", REWARD_MODEL): draft[f"{REWARD_MODEL}.enable_resource_pool"],
        ("the teacher", "distillation"): draft["distillation.enabled"],
    }
    pools = []
    for purpose, section in filter(wanted.get, wanted):
        follows_trainer = section == ROLLOUT and not {GPUS, f"{ROLLOUT}.n_gpus_per_node"} & draft.given
        gpus = max(resources.gpus) if follows_trainer else draft[f"{section}.n_gpus_per_node"]
        pools.append(Pool(purpose, section, draft[f"{section}.nnodes"], gpus))
    return pools


def _left_for_trainer(draft: Draft, resources: Resources) -> list[int]:
    """The GPUs of each node, less those of the job's other pools."""
    left = list(resources.gpus)
    for pool in [] if resources.assumed else other_pools(draft, resources):
        hosts = sorted((index for index, count in enumerate(left) if count >= pool.gpus), key=left.__getitem__)
        for index in hosts[: pool.nodes]:
            left[index] -= pool.gpus
        if len(hosts) < pool.nodes or not any(left):
            keys = [f"{pool.section}.{name}" for name in ("nnodes", "n_gpus_per_node")]
            found = " + ".join(map(str, resources.gpus))
            message = f"{pool.nodes} x {pool.gpus} GPUs for {pool.purpose} do not fit beside a trainer on {found}."
            raise refusal(message, *keys, fix=f"add GPUs, or lower {' or '.join(keys)}")
    return left


def _layouts(free: list[int]) -> list[tuple[int, int]]:
    """Every possible (nodes, GPUs on each): the most GPUs first, and among equals the fewest nodes."""
    found = [(nodes, gpus) for gpus in range(1, max(free) + 1) for nodes in range(1, sum(n >= gpus for n in free) + 1)]
    return sorted(found, key=lambda layout: (math.prod(layout), layout[1]), reverse=True)


def _derive_ranks(draft: Draft, resources: Resources, free: list[int]) -> None:
    """Take the most GPUs over which verl can split a mini-batch. If no layout works, later checks report the sizes."""
    asked = {key: draft[key] for key in (NODES, GPUS) if draft.is_given(key)}
    found = [(n, g) for n, g in _layouts(free) if (asked.get(NODES, n), asked.get(GPUS, g)) == (n, g)]
    if not found:
        found = [next((n, g) for n, g in _layouts(free) if n <= asked.get(NODES, n) and g <= asked.get(GPUS, g))]
        shown = f"{asked.get(NODES, 1)} x {asked[GPUS]} GPUs" if GPUS in asked else f"GPUs on {asked[NODES]} nodes"
        where = "have" if free == list(resources.gpus) else "leave the trainer"
        message = f"The job asks for {shown}, and the nodes {where} {' + '.join(map(str, free))}."
        draft.reject(message, NODES, GPUS, suggest=dict(zip((NODES, GPUS), found[0], strict=True)))

    written = draft.written()  # A size that a recipe interpolates adapts by itself.
    tp, dp = (written[key] if draft.is_given(key) and type(written[key]) is int else 1 for key in (TP, DP))
    groups, samples = [group_size(draft, role) for role in roles(draft)], draft[MINI_BATCH] * draft[SAMPLES]

    def obstacle(nodes: int, gpus: int) -> tuple[str, str] | None:
        ranks = nodes * gpus
        if not replica_fits(tp, dp, gpus, nodes) or any(ranks % group for group in groups):
            return f"they work in groups of {math.lcm(tp * dp, *groups)}", f"use parallel sizes that divide {ranks}"
        if any(samples % (ranks // group) for group in groups):
            fix = f"make {MINI_BATCH} and data.train_batch_size multiples of {ranks}"
            return f"the {samples} samples of a mini-batch must split evenly", fix
        return None

    nodes, gpus = next((layout for layout in found if not obstacle(*layout)), found[0])
    draft.derive(NODES, nodes, "The nodes that were found.")
    draft.derive(
        GPUS, gpus, "One rank on each node's CPUs." if resources.platform == "cpu" else "The GPUs that were found."
    )
    if nodes * gpus < (offered := math.prod(found[0]) if asked else sum(free)):
        uneven = "verl takes the same number from each node", "give the nodes equal numbers of GPUs"
        why, fix = obstacle(*found[0]) or uneven
        draft.problems.append(warning(f"Only {nodes * gpus} of {offered} GPUs are used, as {why}.", fix=fix))


def _derive_ray_resources(draft: Draft, resources: Resources) -> None:
    if resources.nodes[0].cores < (needed := cpus_needed(resources.gpus[0], draft[STORAGE_UNITS])):
        draft.derive(f"{RAY_INIT}.num_cpus", needed, "With fewer logical CPUs, verl waits for ever to be placed.")
    if resources.platform == "cpu":
        draft.derive(f"{RAY_INIT}.num_gpus", resources.gpus[0], "verl places each rank on one of Ray's logical GPUs.")


def _ray_cpus(draft: Draft, resources: Resources) -> list[int]:
    """Ray's CPUs on each node. Empty for an embedded Ray whose number of CPUs is still open."""
    if resources.embedded:
        return [draft[f"{RAY_INIT}.num_cpus"]] if draft[f"{RAY_INIT}.num_cpus"] else []
    return [node.ray_cpus for node in resources.nodes if node.ray_gpus >= draft[GPUS]]


def _check_free_resources(draft: Draft, resources: Resources) -> None:
    """verl checks only the cluster's total of GPUs, and waits for ever if a node lacks free GPUs or CPUs."""
    gpus, units = draft[GPUS], math.ceil(draft[STORAGE_UNITS] / len(resources.nodes))
    if resources.embedded:
        needed = cpus_needed(
            gpus + sum(pool.gpus for pool in other_pools(draft, resources) if not resources.assumed), units
        )
        if (cpus := draft[key := f"{RAY_INIT}.num_cpus"] or needed) < needed:
            draft.reject(f"verl needs {needed} of Ray's CPUs on a node, and has {cpus}.", key, suggest={key: needed})
        return
    needed, hosts = cpus_needed(gpus, units), [node for node in resources.nodes if node.ray_gpus >= gpus]
    small = [node for node in hosts if node.ray_cpus < needed]
    busy = [node for node in hosts if node.ray_gpus - node.busy_gpus < gpus or node.ray_cpus - node.busy_cpus < needed]
    if len(hosts) - len(small) < draft[NODES]:
        message = f"verl needs {needed} of Ray's CPUs on a node, and {small[0].name} has {small[0].ray_cpus}."
        draft.problems.append(error(message, GPUS, fix=f"start each node with --num-cpus={needed}"))
    elif len(hosts) - len(busy) < draft[NODES]:
        node = next(node for node in busy if node not in small)
        message = (
            f"verl needs {gpus} GPUs and {needed} CPUs on a node. Other jobs leave {node.name} "
            f"{node.ray_gpus - node.busy_gpus:g} and {node.ray_cpus - node.busy_cpus:g}."
        )
        draft.problems.append(error(message, "cluster.address", fix="wait for them to end, or use another cluster"))
