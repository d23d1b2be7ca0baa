"""From a job and the hardware to what `serve` needs. It does not need verl."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from math import inf
from typing import Any

from omegaconf import DictConfig

from amdllm.config.compose import Job
from amdllm.config.serving_keys import API_KEY
from amdllm.config.workarounds import Workaround
from amdllm.hardware.node import Node
from amdllm.models.overlay import WEIGHT_SUFFIXES
from amdllm.planning import engine_options
from amdllm.planning.delivery import Delivery, plan_delivery
from amdllm.planning.draft import ACTOR, POLICY_PATH, ROLLOUT, Draft, refusing_bad_values
from amdllm.planning.environment import Environment, apply_workarounds
from amdllm.planning.keys import settle_strays
from amdllm.planning.models import TINY, assign_models, read_sizes, use_partial_copies
from amdllm.planning.paths import expanded, place_run, settle_paths
from amdllm.planning.ray_start import ray_start_env
from amdllm.planning.scaling import Scaling, plan_scaling
from amdllm.planning.site import Reach, Site, find_gpu_site
from amdllm.planning.software import disagreements, software_problems
from amdllm.problems import Problem, Refusal, error, has_error, refusal, warning

ABOVE_ZERO = ("tp", "max_num_seqs", "max_replicas", "target_requests", "max_wait_s", "max_body_mib")
FROM_ZERO = ("port", "min_replicas", "upscale_s", "downscale_s", "max_queued", "drain_s")
# Ray lowers the priority of its workers, and an engine would inherit that.
START_ENV: dict[str, str | None] = {"RAY_worker_niceness": "0"}


@dataclass(frozen=True)
class Engine:
    kind: str  # vllm or transformers
    model: str
    name: str  # That clients ask for.
    options: dict[str, Any]
    gpus: int
    held_gpus: int  # By the replica itself. vLLM's Ray executor asks for its own.


@dataclass(frozen=True)
class ServingPlan:
    name: str
    model: str
    config: DictConfig
    site: Site
    engine: Engine
    scaling: Scaling
    env: dict[str, str]
    ray_start_env: dict[str, str | None]
    workarounds: list[Workaround]
    delivery: Delivery | None
    problems: list[Problem]

    def refuse_if_broken(self) -> None:
        if has_error(self.problems):
            raise Refusal(*self.problems)


def plan_serving(job: Job, nodes: Sequence[Node], shell: Mapping[str, str] = os.environ) -> ServingPlan:
    with refusing_bad_values():
        draft = Draft(job)
        given, named = check_serving_keys(draft)
        check_exposure(draft, has_key=bool(shell.get(API_KEY, "").strip()))
        place_run(draft, f"serve-{job.name}".removesuffix("-run"), shell)
        site = _find_site(draft, nodes)
        _settle_model(draft, site, shell, needs_weights="load_format" not in given)
        env = Environment(draft, site, shell)
        if on_cpu := site.platform == "cpu":
            draft.set_as_given({f"{ROLLOUT}.name": "transformers"})
        else:
            engine_options.lay_into_rollout(draft, site, given)
        _check_model(draft, site)
        use_partial_copies(draft, site)
        delivery, workarounds = plan_delivery(draft, site, env), apply_workarounds(draft, site, env, "serve")
        if on_cpu:
            options, gpus = engine_options.cpu_options(draft, given), 0
        else:
            options, gpus = engine_options.vllm_options(draft, site, env.values())
        spans_nodes = options.get(engine_options.EXECUTOR) == "ray"
        scaling = plan_scaling(draft, site, gpus, spans_nodes)
        env.offer(_own_variables(site, scaling, spans_nodes), "amdllm")
        start_env = START_ENV | ({} if on_cpu else ray_start_env(draft, site, workarounds))
        kind, options = draft[f"{ROLLOUT}.name"], options | {"max_num_seqs": scaling.batch}
        draft.problems += software_problems(site.nodes, site.platform, ("torch", kind), ("ray", kind))
        draft.problems += disagreements(site.nodes)
        name = draft["serve.name"] or named
        engine = Engine(kind, draft[POLICY_PATH], name, options, gpus, held_gpus=0 if spans_nodes else gpus)
        problems = list(map(engine_options.in_own_keys, dict.fromkeys(draft.problems)))
        return ServingPlan(
            job.name, named, draft.config, site, engine, scaling, env.values(), start_env, workarounds, delivery,
            problems,
        )  # fmt: skip


def check_serving_keys(draft: Draft) -> tuple[dict[str, Any], str]:
    """What needs no hardware. Returns the engine's options, and the model as it was named."""
    if keys := [key for key in ("serve.api_key", f"{engine_options.KEY}.api_key") if draft.is_given(key)]:
        raise refusal("A setting would show in files and process lists.", *keys, fix=f"export {API_KEY} instead")
    settle_strays(draft)
    for name in (*ABOVE_ZERO, *FROM_ZERO):
        value, limit = draft[key := f"serve.{name}"], 65536 if name == "port" else inf
        if value is not None and not (0 <= value < limit and (value or name in FROM_ZERO)):
            least = "above 0" if name in ABOVE_ZERO else "from 0 to 65535" if name == "port" else "from 0 up"
            draft.reject(f"{value} is not a number {least}.", key, mend={key: draft.job.stock[key]})
    given = engine_options.given_options(draft)
    if has_error(draft.problems):
        raise Refusal(*draft.problems)
    named = draft[POLICY_PATH] if draft.is_given(POLICY_PATH) else draft["model"]
    assign_models(draft, example="model=THE_RUN_FOLDER_OF_AMDLLM_TRAIN")
    if draft[POLICY_PATH] == TINY:
        fix = "`amdllm train +recipe=grpo_tiny run.dir=demo`, and then model=demo"
        raise refusal("The demo's model exists only once it is trained.", "model", fix=fix)
    return given, named


def check_exposure(draft: Draft, has_key: bool) -> None:
    host = draft["serve.host"]
    if has_key or _is_loopback(host):
        return
    message = f"With no API key, anyone who can reach {host or 'this machine'} can use the model."
    fix = f"export {API_KEY}=$(openssl rand -hex 32)"
    if draft["serve.allow_anonymous"]:
        draft.problems.append(warning(message, "serve.allow_anonymous", fix=fix))
    else:
        draft.problems.append(error(message, "serve.host", fix=f"{fix}, or serve.allow_anonymous=true"))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _find_site(draft: Draft, nodes: Sequence[Node]) -> Site:
    site = find_gpu_site(draft, nodes, may_assume=False, fix="run where the GPUs are, or platform=cpu")
    site = site or Site("cpu", tuple(nodes), (0,) * len(nodes))
    draft.config.platform = site.platform
    return site


def _settle_model(draft: Draft, site: Site, shell: Mapping[str, str], needs_weights: bool) -> None:
    folder = expanded(draft[POLICY_PATH], "model")
    has_config = os.access(folder / "config.json", os.F_OK)
    if needs_weights and has_config and not any(path.suffix in WEIGHT_SUFFIXES for path in folder.iterdir()):
        fix = "give a folder with them; on a GPU, serve.engine.load_format=dummy makes up random ones"
        draft.problems.append(error(f"{folder} holds no weights.", "model", fix=fix))
    draft.set_as_given({"critic.enable": False})
    settle_paths(draft, site, shell)


def _check_model(draft: Draft, site: Site) -> None:
    size = read_sizes(draft, {}, Reach(must=True, on_cluster=not site.embedded)).get(ACTOR)
    if size and site.platform != "cpu" and not size.heads_split(tp := draft[engine_options.TP]):
        fitting = max(ranks for ranks in range(1, tp) if size.heads_split(ranks))
        message = f"{size.heads} attention heads, with {size.kv_heads} for keys, do not split over {tp} GPUs."
        draft.reject(message, "serve.tp", mend={"serve.tp": fitting})


def _own_variables(site: Site, scaling: Scaling, spans_nodes: bool) -> dict[str, str]:
    if scaling.on_a_node:  # Replicas share the cores, so idle threads must not spin.
        threads = max(min(node.cores for node in site.nodes) // scaling.on_a_node, 1)
        return {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "PASSIVE"}
    # Ray can hide the GPUs from a replica that holds none, and vLLM would then find no platform.
    return {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"} if spans_nodes else {}
