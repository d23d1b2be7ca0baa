"""Where a job runs: its platform, its nodes, the GPUs that it may use on each, and their software."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from amdllm.core.config.workarounds import Workaround, version_is_in
from amdllm.core.hardware.gpus import (
    CUDA,
    HIP,
    INSTINCT_GIB,
    MASKS,
    ROCR,
    MaskError,
    allowed_amd_gpus,
    count_nvidia_gpus,
    family,
    masks_for_ray,
    ray_sees_allowed_gpus,
)
from amdllm.core.hardware.node import Node
from amdllm.core.planning.draft import ROLLOUT, Draft
from amdllm.core.problems import Problem, error, refusal, warning
from amdllm.patches import registry

ASSUMED_GPUS, ASSUMED_CORES = 8, 128
TESTED = {"python": ">=3.11,<3.13"} | {package: registry.TESTED[package] for package in ("verl", "ray", "vllm")}
# Nodes exchange these packages' pickles and collectives.
MUST_AGREE = ("amdllm", "ray", "torch", "verl", "transformers", "vllm", "sglang")
RAY_INIT = "ray_kwargs.ray_init"
CPUS_PER_RANK = 3  # What verl reserves from Ray.


@dataclass(frozen=True)
class Resources:
    platform: str
    nodes: tuple[Node, ...]
    gpus: tuple[int, ...]  # On each node. On a CPU: Ray's logical GPUs, one for each rank.
    assumed: bool = False  # The hardware was named, not found.

    @property
    def embedded(self) -> bool:
        return self.nodes[0].ray_id is None

    @property
    def gpu_bytes(self) -> int | None:
        found = min((node.gpu_bytes for node in self.nodes if node.gpu_bytes), default=None)
        return found or (INSTINCT_GIB[self.platform] << 30 if self.platform in INSTINCT_GIB else None)

    @property
    def how(self) -> str:
        return "assumed, not found" if self.assumed else "embedded Ray" if self.embedded else "Ray cluster"


@dataclass(frozen=True)
class Reach:
    """Decides how serious it is that this machine cannot read an input."""

    must: bool  # The job is about to run, so it needs its inputs.
    on_cluster: bool  # The job's nodes may have files that this machine lacks.
    is_elsewhere: bool = False  # The plan is for hardware that was named, not found.

    @property
    def has_every_file(self) -> bool:
        """Whether the run would be on this machine, so that a missing file is an error in a dry plan too."""
        return not (self.on_cluster or self.is_elsewhere)


def find_resources(draft: Draft, nodes: Sequence[Node], may_assume: bool) -> Resources:
    """`nodes` is this machine, or the nodes of a running cluster to which Ray gave GPUs."""
    if resources := find_gpu_resources(
        draft, nodes, may_assume, fix="run where the GPUs are, or try +recipe=grpo_tiny here"
    ):
        return resources
    _require_cpu_rollout(draft, by_choice=draft["platform"] == "cpu")
    return _on_cpus(draft, nodes)


def find_gpu_resources(draft: Draft, nodes: Sequence[Node], may_assume: bool, fix: str) -> Resources | None:
    """None if no GPU is named or found. `fix` is what to suggest if `platform` names a GPU and there is none."""
    wanted = draft["platform"]
    resources = _as_found(nodes) if wanted != "cpu" else None
    if resources and (wanted in ("auto", resources.platform) or wanted == family(resources.platform)):
        return resources
    if wanted in ("auto", "cpu"):
        return None
    if not may_assume:
        found = f"has {resources.platform} GPUs" if resources else "has no GPU"
        fix = "platform=auto" if resources else fix
        raise refusal(f"platform={wanted} was asked for, but {_place(nodes)} {found}.", "platform", fix=fix)
    count = draft["trainer.n_gpus_per_node"] if draft.is_given("trainer.n_gpus_per_node") else ASSUMED_GPUS
    node = Node("assumed", wanted, count, ASSUMED_CORES)
    return Resources(wanted, (node,) * draft["trainer.nnodes"], (count,) * draft["trainer.nnodes"], assumed=True)


def _as_found(nodes: Sequence[Node]) -> Resources | None:
    usable = [(node, count) for node in nodes if node.platform != "cpu" and (count := _offered(node))]
    if not usable:
        return None
    platforms = {node.platform for node, _ in usable}
    if len({family(platform) for platform in platforms}) > 1:
        raise refusal("The cluster mixes AMD and NVIDIA GPUs.", "cluster.address", fix="use a cluster of one kind")
    platform = platforms.pop() if len(platforms) == 1 else "rocm"
    return Resources(platform, tuple(node for node, _ in usable), tuple(count for _, count in usable))


def usable_gpus(node: Node) -> int:
    """The number of a node's GPUs that its masks leave visible."""
    try:
        if node.platform == "cuda":
            return count_nvidia_gpus(node.env, node.installed_gpus)
        return len(allowed_amd_gpus(node.env, node.installed_gpus))
    except MaskError as cause:
        raise refusal(f"On {node.name}, {cause}.", fix=f"set {HIP} alone, to GPU numbers") from None


def _offered(node: Node) -> int:
    count = usable_gpus(node)
    return node.ray_gpus if node.ray_id else count


def _on_cpus(draft: Draft, nodes: Sequence[Node]) -> Resources:
    if not nodes:
        raise refusal(
            "No node of the cluster has a GPU resource, and verl places each rank on one, on a CPU too.",
            "cluster.address",
            fix="start the nodes that should train with `ray start --num-gpus=1 --num-cpus=8`",
        )
    if nodes[0].ray_id:
        return Resources("cpu", tuple(nodes), tuple(node.ray_gpus for node in nodes))
    ranks = draft["trainer.n_gpus_per_node"] if draft.is_given("trainer.n_gpus_per_node") else 1
    teachers = draft["distillation.n_gpus_per_node"] if draft["distillation.enabled"] else 0
    return Resources("cpu", tuple(nodes), (ranks + teachers,))


def _require_cpu_rollout(draft: Draft, by_choice: bool) -> None:
    rollout = draft[f"{ROLLOUT}.name"]
    if rollout not in (None, "transformers"):
        because = "platform=cpu" if by_choice else "no GPU is in reach"
        raise refusal(
            f"This job generates with {rollout}, which needs a GPU, and {because}.",
            f"{ROLLOUT}.name",
            fix="+recipe=grpo_tiny or +recipe=grpo_smollm runs on a CPU; cluster.address=HOST:6379 joins a GPU cluster",
        )


def _place(nodes: Sequence[Node]) -> str:
    return "this machine" if nodes and nodes[0].ray_id is None else "the cluster"


def ray_start_env(draft: Draft, resources: Resources, workarounds: list[Workaround]) -> dict[str, str | None]:
    """The changes to the shell's environment with which the embedded Ray starts. None means unset."""
    node, settle_masks = resources.nodes[0], any(entry.name == "gpu_masks" for entry in workarounds)
    if not resources.embedded:
        if settle_masks:
            draft.problems += mask_problems(resources.nodes)
        return {}
    if resources.platform == "cpu":
        # Ray hands out whatever the mask lists, and a negative number selects no GPU.
        mask = HIP if family(node.platform) == "rocm" else CUDA
        return dict.fromkeys(MASKS) | {mask: ",".join(str(-1 - rank) for rank in range(resources.gpus[0]))}
    if not settle_masks:
        return {}
    wanted = masks_for_ray(node.env, node.installed_gpus)
    changes = {name: value for name, value in wanted.items() if node.env.get(name) != value}
    if changes:
        given = " ".join(f"{name}={node.env[name]}" for name in MASKS if name in node.env)
        subset = wanted[HIP]
        now = f"{HIP}={subset}, the same GPUs" if subset else "no mask, as that is every GPU"
        fix = "none is needed; workarounds.gpu_masks=false leaves the masks alone"
        draft.problems.append(warning(f"In place of {given}, Ray starts with {now}.", fix=fix))
    return changes


def mask_problems(nodes: Sequence[Node]) -> Iterator[Problem]:
    for node in nodes:
        if not ray_sees_allowed_gpus(node.env, node.installed_gpus):
            allowed = masks_for_ray(node.env, node.installed_gpus)[HIP]
            message = f"Ray on {node.name} started with a {CUDA} or {ROCR} that verl cannot work under."
            yield error(message, fix=f"unset both and restart that node with {HIP}={allowed}")


def check_software(draft: Draft, resources: Resources, needed: Collection[str], tested: Collection[str]) -> None:
    """Record missing and untested packages, and nodes that differ. Nothing is known of hardware that is assumed."""
    if not resources.assumed:
        draft.problems += software_problems(resources.nodes, resources.platform, needed, tested)
        draft.problems += disagreements(resources.nodes)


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
            yield warning(f"{package} {version} is outside the tested range.", fix=f"use '{package}{wanted}'")


def cpus_needed(ranks: int, storage_units: int) -> int:
    """Ray's CPUs on one node: for its ranks, TransferQueue's controller and storage, and one for other actors."""
    return CPUS_PER_RANK * ranks + 1 + storage_units + 1
