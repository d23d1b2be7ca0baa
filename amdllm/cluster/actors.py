"""The actors of this job: which has died, and what the others are doing."""

from collections import defaultdict

from amdllm.cluster.internals import actors_of_this_job
from amdllm.cluster.stacks import read_stacks
from amdllm.cluster.survey import ask_nodes, distinct_names

STACKS_TIMEOUT_S = 20
ENDINGS = {
    "WORKER_DIED": "died",
    "NODE_DIED": "was lost with its node",
    "OUT_OF_MEMORY": "was ended by Ray, as its node was running low on memory",
}
ROLES = {
    "Controller": "The trainer",
    **dict.fromkeys(("WorkerDict", "RayTrainWorker"), "A training rank"),
    "RewardLoopWorker": "A reward worker",
    "AgentLoopWorkerTQ": "An agent worker",
    **dict.fromkeys(("Server", "vLLMHttpServer", "SGLangHttpServer"), "A rollout server"),
}


def first_death() -> str | None:
    """Those that follow from it, as of the actors that the dead one had started, are passed over."""
    import ray

    if not (dead := [actor for actor in actors_of_this_job("DEAD") if actor.ending in ENDINGS]):
        return None
    actor = min(dead, key=lambda actor: actor.ended_at)
    host = distinct_names(ray.nodes()).get(actor.node_id, "a node")
    role = ROLES.get(actor.kind, f"The actor {actor.kind}")
    return f"{role} (process {actor.pid} on {host}) {ENDINGS[actor.ending]}."


def stacks_of_actors() -> str:
    by_node: dict[str, dict[int, str]] = defaultdict(dict)
    for actor in actors_of_this_job("ALIVE"):
        by_node[actor.node_id][actor.pid] = actor.kind
    names = {ray_id: f"Node {ray_id[:6]}" for ray_id in by_node}
    answers, problems = ask_nodes(names, _stacks_on_this_node, dict(by_node), timeout_s=STACKS_TIMEOUT_S)
    return "".join([*(f"--- {problem.message}\n" for problem in problems), *answers.values()])


def _stacks_on_this_node(by_node: dict[str, dict[int, str]]) -> str:
    import ray

    return read_stacks(by_node[ray.get_runtime_context().get_node_id()])
