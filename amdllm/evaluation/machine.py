"""What generates on this machine: vLLM on its GPUs, with the platform's workarounds, or transformers on its CPUs."""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amdllm.core.cluster.connection import EMBEDDED_ENV
from amdllm.core.config.compose import compose_job
from amdllm.core.hardware import gpus as masks
from amdllm.core.hardware.gpus import family
from amdllm.core.hardware.node import Node
from amdllm.core.planning.draft import POLICY_PATH, ROLLOUT, Draft
from amdllm.core.planning.environment import Environment, apply_model_workarounds, apply_workarounds
from amdllm.core.planning.resources import Resources, software_problems, usable_gpus
from amdllm.core.problems import Problem, error, refusal
from amdllm.evaluation.models import Run, setting
from amdllm.evaluation.prompts import Model
from amdllm.evaluation.scoring import worker_env_of
from amdllm.generation.options import TP, rollout_options
from amdllm.models.plan import config_changes
from amdllm.models.traits import SLIDING_WINDOW, traits_of

# In one process with its scheduler, vLLM gets all requests before its first step, and so repeats its batches.
OWN_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn", "PYTHONUNBUFFERED": "1"}
OWN_OPTIONS = {"model": "RUN_OR_MODEL", "tensor_parallel_size": "--tp", "data_parallel_size": "a GPU mask"}


@dataclass(frozen=True)
class Machine:
    platform: str = "cpu"
    masks: list[dict[str, str | None]] = field(default_factory=list)  # For each copy of the model. None means unset.
    options: dict[str, Any] = field(default_factory=dict)  # The arguments of vLLM's LLM class.
    env: dict[str, str] = field(default_factory=dict)
    workarounds: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        if self.platform == "cpu":
            return "cpu; transformers generates"
        return f"{self.platform}; vLLM generates, up to {len(self.masks)} x {self.options['tensor_parallel_size']} GPUs"


class Planner:
    """Checks the flags against this machine, and plans the `Machine` once the models are known."""

    def __init__(self, flags: Namespace, run: Run | None, node: Node, shell: Mapping[str, str]) -> None:
        self._flags, self._run, self._shell = flags, run, shell
        gpus = 0 if flags.cpu or node.platform == "cpu" else usable_gpus(node)
        self._resources = Resources(node.platform if gpus else "cpu", (node,), (gpus,))
        self._draft = Draft(compose_job([], needs_verl=False))
        known = {name: choice for name, choice in setting(run, "workarounds", {}).items() if choice is False}
        self._draft.set_as_given({f"workarounds.{name}": choice for name, choice in known.items()})
        self._draft.set_as_given({"platform": self._resources.platform, f"{ROLLOUT}.name": "vllm"})
        if not gpus and ((flags.tp or 1) > 1 or flags.engine):
            raise refusal("--tp and --engine are for vLLM, and here the CPU generates.", fix="leave them out")
        if (flags.tp or 1) > max(gpus, 1):
            raise refusal(f"--tp {flags.tp} needs that many GPUs, and this machine offers {gpus}.", fix=f"--tp {gpus}")
        if taken := [name for name, _ in flags.engine if name in OWN_OPTIONS]:
            raise refusal(f"{taken[0]} is not for --engine.", fix=f"use {OWN_OPTIONS[taken[0]]}")

    def software_problems(self, has_images: bool) -> list[Problem]:
        engine = () if self._resources.platform == "cpu" else ("vllm",)
        if has_images and not engine:
            return [error("The data has images, which only vLLM can see, and here the CPU generates.", fix="use a GPU")]
        needed = "torch", "transformers", *engine, *["qwen_vl_utils"] * has_images
        return software_problems(self._resources.nodes, self._resources.platform, needed, engine)

    def changes_to(self, model: str) -> dict[str, Any]:
        """The changes that workarounds make to a model's config.json."""
        self._draft.set_as_given({POLICY_PATH: model.replace("${", "")})
        return config_changes(self._draft, self._resources)

    def machine(self, models: Sequence[Model], problems: list[Problem]) -> Machine:
        if self._resources.platform == "cpu":
            return Machine()
        env = Environment(self._draft, self._resources, {**self._shell, **worker_env_of(self._run)})
        ranks = self._ranks(models)
        traits = {trait for model in models for trait in traits_of(model.size, ranks)}
        if any(model.size and model.size.has_latent_attention for model in models):  # It needs a back end of its own.
            traits.discard(SLIDING_WINDOW)
        applied = apply_model_workarounds(self._draft, self._resources, env, "serve", traits)
        applied += apply_workarounds(self._draft, self._resources, env, job="serve")  # For vLLM without a trainer.
        problems += self._draft.problems
        env.offer(EMBEDDED_ENV | OWN_ENV, "amdllm")
        values = worker_env_of(self._run) | env.values()
        options: dict[str, Any] = {"tensor_parallel_size": ranks} | rollout_options(self._draft)
        if ranks > 1:
            options["distributed_executor_backend"] = "mp"
        names = [entry.name for entry in applied]
        return Machine(self._resources.platform, self._masks(ranks), options | dict(self._flags.engine), values, names)

    def _ranks(self, models: Sequence[Model]) -> int:
        ranks = self._flags.tp or math.gcd(setting(self._run, TP, 1), self._resources.gpus[0])
        for model in models:
            if model.size and not model.size.heads_split(ranks):
                largest = max(fewer for fewer in range(1, ranks) if model.size.heads_split(fewer))
                message = f"The {model.size.heads} attention heads of {model.spec.name} do not split over {ranks} GPUs."
                raise refusal(message, fix=f"--tp {largest}")
        return ranks

    def _masks(self, ranks: int) -> list[dict[str, str | None]]:
        """The GPU masks of each copy of the model. Only one is set, as on ROCm vLLM refuses two that differ."""
        node, count = self._resources.nodes[0], self._resources.gpus[0]
        if family(node.platform) == "rocm":
            name, gpus = masks.HIP, list(map(str, masks.allowed_amd_gpus(node.env, node.installed_gpus)))
        else:
            name, gpus = masks.CUDA, node.env.get(masks.CUDA, ",".join(map(str, range(count)))).split(",")
        groups = [gpus[first : first + ranks] for first in range(0, count - ranks + 1, ranks)]
        return [dict.fromkeys(masks.MASKS) | {name: ",".join(map(str.strip, group))} for group in groups]
