"""`tuning_run`: bring tuned files to the rollout, and clear each way in which vLLM would pass them over."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from amdllm.hardware.devices import family
from amdllm.planning.draft import POLICY_PATH, ROLLOUT, Draft
from amdllm.planning.environment import ENV_KEY, Environment
from amdllm.planning.experts import moe_shape, rollout_layout
from amdllm.planning.site import Site
from amdllm.problems import Refusal, error, warning
from amdllm.tuned.folder import FOLDER_VARIABLE, TunedFolder
from amdllm.tuned.names import differences, vllm_name
from amdllm.tuned.shapes import MoeShape

KEY = "tuning_run"


@dataclass(frozen=True)
class Delivery:
    source: TunedFolder
    target: Path  # On each node's own disk.

    @classmethod
    def of(cls, named: str) -> "Delivery":
        source = TunedFolder.read(named, KEY)
        return cls(source, Path("/tmp", source.copy_prefix + secrets.token_hex(4)))


def plan_delivery(draft: Draft, site: Site, env: Environment) -> Delivery | None:
    if not draft[KEY]:
        return None
    delivery = Delivery.of(draft[KEY])
    if (rollout := draft[f"{ROLLOUT}.name"]) != "vllm":
        fix = f"leave out {KEY}" + ("; SGLANG_MOE_CONFIG_DIR can name its sglang/" if rollout == "sglang" else "")
        draft.problems.append(error(f"Only vLLM is given tuned files, and {rollout} generates here.", KEY, fix=fix))
        return None
    _clear_the_way(draft, site, env, delivery.target)
    try:
        shape = moe_shape(draft, draft[POLICY_PATH], *rollout_layout(draft))
    except Refusal as refused:
        message = f"The tuned files were not compared with the model. {refused.problems[0].message}"
        draft.problems.append(warning(message, KEY, fix="see after the first step whether one was loaded"))
    else:
        check_fit(draft, site, delivery.source, shape)
    return delivery


def check_fit(draft: Draft, site: Site, folder: TunedFolder, shape: MoeShape) -> None:
    """In all but the device's name, which only a worker knows."""
    wanted, retune = vllm_name(shape, "any"), "run `amdllm tune` with this job's recipe and keys"
    apart = {name: differences(wanted, name, ignoring=["device_name"]) for name in folder.tables}
    if all(apart.values()):
        nearest = min(apart, key=lambda name: len(apart[name]))
        message = f"No tuned file fits this rollout. The nearest is {nearest}: {'; '.join(apart[nearest])}."
        draft.problems.append(error(message, KEY, fix=retune))
    for name, evidence in folder.evidence.items():
        sizes = evidence["shape"]["K"], evidence["shape"]["topk"]
        if apart.get(name) == [] and sizes != (shape.K, shape.topk):
            message = f"{name} was tuned for K={sizes[0]} and top-{sizes[1]}, which its name omits, not for {shape}."
            draft.problems.append(warning(message, KEY, fix=retune))
    for message in dict.fromkeys(message for node in site.nodes for message in folder.staleness(node.versions)):
        draft.problems.append(warning(message, KEY, fix=retune))


def _clear_the_way(draft: Draft, site: Site, env: Environment, folder: Path) -> None:
    needed = {FOLDER_VARIABLE: str(folder)}
    if env.values().get("VLLM_LOGGING_LEVEL", "").upper() != "DEBUG":
        needed["VLLM_LOGGING_LEVEL"] = "INFO"
    if family(site.platform) == "rocm":
        needed["VLLM_ROCM_USE_AITER_MOE"] = "0"
    env.force(needed, KEY)
    for name, value in needed.items():
        if env.values()[name] != value:
            message = f"With {name}={env.values()[name]}, vLLM would not load the tuned file, or not say so."
            draft.problems.append(error(message, f"{ENV_KEY}.{name}", KEY, fix="leave out one of the two"))
    if env.values().get("VLLM_BATCH_INVARIANT", "0") != "0":
        fix = f"leave out {KEY}, or set {ROLLOUT}.full_determinism=false and unset VLLM_BATCH_INVARIANT"
        draft.problems.append(error("In batch-invariant mode vLLM skips every tuned file.", KEY, fix=fix))
    backend = f"{ROLLOUT}.engine_kwargs.vllm.moe_backend"
    draft.derive(backend, "triton", "vLLM's other MoE back ends read no tuned file.")
    if draft[backend] not in ("triton", "auto"):
        message = f"The {draft[backend]} back end reads no tuned file."
        draft.problems.append(error(message, backend, KEY, fix=f"{backend}=triton"))
