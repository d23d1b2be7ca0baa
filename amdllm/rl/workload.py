"""Record a mixture of experts' batch sizes and expert loads in an attempt's first step, for `tune.workload`."""

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor

from amdllm.core.files import write_text
from amdllm.models.routing import choosing_experts, expert_blocks
from amdllm.models.size import model_size
from amdllm.rl.inspection import engines_of
from amdllm.tuned_files.workload import WORKLOAD_FILE, Workload


class RankRecorder:
    """Counts what a rank's routers do until it is closed. They route the rollout's own tokens."""

    def __init__(self, engines: list[Any]) -> None:
        self._forward, self._backward = Counter[int](), Counter[int]()
        self._loads: dict[int, Tensor] = {}
        self._hooks, self._first_layer = ExitStack(), min(expert_blocks(engines[0].module))
        for engine in engines:
            size = model_size(engine.model_config.hf_config.to_dict())
            self._hooks.enter_context(choosing_experts(engine.module, size, self._count))

    def close(self) -> tuple[dict[int, int], dict[int, int], list[list[int]]]:
        self._hooks.close()
        return self._forward, self._backward, [self._loads[layer].tolist() for layer in sorted(self._loads)]

    def _count(self, layer: int, scores: Tensor, chosen: Tensor) -> Tensor:
        tokens, slots = len(chosen), chosen.flatten()
        if layer not in self._loads:
            self._loads[layer] = slots.new_zeros(scores.shape[-1])
        self._loads[layer].index_add_(0, slots, torch.ones_like(slots))  # bincount would wait for the GPU.
        if layer == self._first_layer:
            self._forward[tokens] += 1
            if scores.requires_grad:
                scores.register_hook(lambda _: self._backward.update([tokens]))
        return chosen


def with_workload_record(base: type) -> type:
    class RecordingWorkload(base):
        is_recording: bool | None = None  # None before the first step.

        def on_step_begin(self) -> None:
            if self.is_recording is None:
                self.is_recording = ray.get(self.actor_rollout_wg.workers[0].__ray_call__.remote(_start))
                if self.is_recording:
                    self.take_rollout_calls()  # Those of the first validation.
            super().on_step_begin()

        def on_step_end(self) -> None:
            if self.is_recording:
                self.is_recording = False
                of_rank = ray.get(self.actor_rollout_wg.workers[0].__ray_call__.remote(_finish))
                workload = Workload(self.take_rollout_calls(), *of_rank)
                write_text(Path(self.config.run.dir, WORKLOAD_FILE), json.dumps(workload.as_json()) + "\n")
            super().on_step_end()

        def take_rollout_calls(self) -> dict[int, int]:
            servers = [each for each in self.llm_server_manager.server_handles if hasattr(each, "take_batch_sizes")]
            by_replica = ray.get([server.take_batch_sizes.remote() for server in servers])
            return max(by_replica, key=lambda calls: sum(calls.values()), default={})

    return RecordingWorkload


def _start(worker: Any) -> bool:
    """Begin to record, if the policy is a transformers model with experts."""
    engines = [engine for role, engine in engines_of(worker).items() if role != "critic"]
    if not all(getattr(engine, "has_experts", False) for engine in engines):
        return False
    worker.workload_recorder = RankRecorder(engines)
    return True


def _finish(worker: Any) -> tuple:
    return vars(worker).pop("workload_recorder").close()
