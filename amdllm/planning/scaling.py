"""How many replicas serve, and how many requests each takes."""

from dataclasses import dataclass
from math import ceil

from amdllm.planning.draft import Draft
from amdllm.planning.site import Site
from amdllm.problems import refusal

# Ray's defaults, 5 requests at most and 2 on average, would leave a GPU idle.
BATCHES = {"cpu": 16, "gpu": 256}
TARGET_SHARE = 0.75


@dataclass(frozen=True)
class Scaling:
    least: int
    most: int
    on_a_node: int | None  # Without GPUs, nothing else would spread them.
    batch: int  # The requests that a replica runs at once,
    target: float  # and the average above which another is added.
    queue: int
    up_s: float
    down_s: float


def plan_scaling(draft: Draft, site: Site, gpus: int, spans_nodes: bool) -> Scaling:
    """`gpus` is of one replica."""
    keys = draft["serve"]
    batch = keys.max_num_seqs or BATCHES["gpu" if gpus else "cpu"]
    target = keys.target_requests or TARGET_SHARE * batch
    if target >= batch:
        message = f"A replica runs {batch} requests at most, so with this target another is added only once they queue."
        draft.reject(message, "serve.target_requests", mend={"serve.target_requests": TARGET_SHARE * batch})
    if keys.max_replicas and keys.min_replicas > keys.max_replicas:
        mend = {"serve.max_replicas": keys.min_replicas}
        draft.reject("The least number of replicas is above the most.", "serve.min_replicas", *mend, mend=mend)
    usual = _fitting(draft, site, gpus, spans_nodes) if gpus else len(site.nodes)
    most = keys.max_replicas or max(usual, keys.min_replicas)
    least, queue = keys.min_replicas if keys.autoscale else most, batch if keys.max_queued is None else keys.max_queued
    on_a_node = None if gpus else ceil(most / len(site.nodes))
    return Scaling(least, most, on_a_node, batch, target, queue, keys.upscale_s, keys.downscale_s)


def _fitting(draft: Draft, site: Site, gpus: int, spans_nodes: bool) -> int:
    free = [int(count - node.busy_gpus) for node, count in zip(site.nodes, site.gpus, strict=True)]
    fitting = sum(free) // gpus if spans_nodes else sum(count // gpus for count in free)
    found = f"{' + '.join(map(str, free))} of {sum(site.gpus)} are free"
    if not fitting:
        fix = "lower serve.tp, free some GPUs, or give cluster.address of a larger cluster"
        raise refusal(f"A replica needs {gpus} GPU, and {found}.", "serve.tp", fix=fix)
    for key in ("serve.min_replicas", "serve.max_replicas"):
        if (draft[key] or 0) > fitting:
            draft.reject(f"{draft[key]} replicas of {gpus} GPU do not fit: {found}.", key, mend={key: fitting})
    return fitting
