"""The runner that times vLLM's fused-MoE kernel on its actor's GPU, and what it asks the installed vLLM."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import cycle
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import fused_moe as kernel

from amdllm.core.problems import Refusal
from amdllm.patches.vllm import HAS_AITER
from amdllm.tuned_files.moe.files import LADDER, Config, Table, entry_for, name_parts, read_table, sglang_name
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.batches import Batch, random_batch
from amdllm.tuning.moe.layer import Layer
from amdllm.tuning.runner import GraphRunner, WrongOutputError, current_stack
from amdllm.tuning.timing import Graph, measure_peaks
from amdllm.tuning.trials import Routing, RunnerInfo, Stack

NEIGHBOURS = 4
MIN_CALLS, MAX_CALLS, MAX_COPIES = 8, 128, 16
COLD_BYTES = 2**29  # A graph reads this much, to flush the cache as other layers would: 256 MiB on an MI300X.
PLAIN_CONFIG = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1, "SPLIT_K": 1}


@dataclass(frozen=True)
class Workload:
    """The calls of one graph, each a copy of the layer and a batch, and the expected output of the last."""

    turns: list[tuple[Layer, Batch]]
    expected: Tensor


class MoeRunner(GraphRunner):
    def __init__(self, shape: MoeShape, routing: Routing, device: str = "cuda") -> None:
        super().__init__()
        self._shape, self._routing, self._device = shape, routing, torch.device(device)
        torch.manual_seed(0)
        first = Layer(shape, self._device)
        copies = min(math.ceil(2 * COLD_BYTES / first.nbytes), MAX_COPIES)
        self._layers = [first, *(Layer(shape, self._device) for _ in range(copies - 1))]
        self._workloads: dict[int, Workload] = {}
        self.stack = stack()
        self.require_health()

    def describe(self, batch_sizes: tuple[int, ...]) -> RunnerInfo:
        shape, torch_name = self._shape, torch.cuda.get_device_name()
        baselines, is_shipped = vllm_baselines(shape, batch_sizes)
        peaks = measure_peaks(self._device)
        return RunnerInfo(
            self.stack,
            file_name(shape),
            sglang_name(shape, torch_name) if torch_name else None,
            baselines,
            is_shipped,
            hints(shape, list(baselines)),
            {tokens: self._floor_us(tokens, *peaks) for tokens in batch_sizes},
            has_aiter=bool(HAS_AITER.get()()) and shape.weights.suits_aiter and shape.gated,
        )

    def run_plain_config(self) -> None:
        self.capture(8 * math.ceil(self._shape.routed_over / self._shape.topk), PLAIN_CONFIG)

    def capture(self, tokens: int, config: Config) -> Graph:
        workload = self._workload(tokens)
        graph = Graph([partial(layer.run, batch, config) for layer, batch in workload.turns])
        if mismatch := self._layers[0].mismatch(graph.output, workload.expected):
            raise WrongOutputError(mismatch)
        return graph

    def _workload(self, tokens: int) -> Workload:
        if tokens not in self._workloads:
            torch.manual_seed(tokens)  # Every GPU must see the same routing, or their times could not be compared.
            batches = [
                random_batch(self._shape, tokens, self._routing, self._device) for _ in range(self._calls(tokens))
            ]
            batches.sort(key=lambda batch: bool((batch.expert_ids < self._shape.E).any()))  # The last must do work.
            turns = list(zip(cycle(self._layers), batches))
            self._workloads[tokens] = Workload(turns, turns[-1][0].reference(batches[-1]))
        return self._workloads[tokens]

    def _calls(self, tokens: int) -> int:
        shape = self._shape
        share_chosen = 1 - (1 - shape.topk / shape.routed_over) ** tokens
        bytes_each = share_chosen * self._layers[0].nbytes + 2 * tokens * shape.topk * shape.K
        return min(max(math.ceil(COLD_BYTES / bytes_each), MIN_CALLS), MAX_CALLS)

    def _floor_us(self, tokens: int, bytes_per_s: float, operations_per_s: float) -> float:
        """The roofline: the longer of reading the chosen experts once, and multiplying at the GPU's peak rate."""
        shape = self._shape
        choices = [batch.expert_ids[batch.expert_ids < shape.E] for _, batch in self._workload(tokens).turns]
        weights_each = (shape.up_features + shape.N) * shape.K
        read_s = fmean(len(ids.unique()) for ids in choices) * weights_each * shape.weights.bits / 8 / bytes_per_s
        rate = operations_per_s * (2 if shape.weights.quantises_activations else 1)
        return round(1e6 * max(read_s, fmean(map(len, choices)) * 2 * weights_each / rate), 1)


def stack() -> Stack:
    return current_stack(name_parts(kernel.get_config_file_name(1, 1, None))["device_name"], metadata.version("vllm"))


def file_name(shape: MoeShape) -> str:
    return kernel.get_config_file_name(shape.E, shape.N, shape.weights.label, shape.weights.block_list)


def vllm_baselines(shape: MoeShape, batch_sizes: Iterable[int]) -> tuple[Table, bool]:
    """What vLLM would use at every size that a file must cover, and whether that comes from a file of its own."""
    shipped = kernel.get_moe_configs(shape.E, shape.N, shape.weights.label, *(shape.weights.block_list or (0, 0)))
    sizes = sorted({*LADDER, *batch_sizes, *(shipped or ())})
    if not shipped:
        return _defaults(shape, sizes), False
    return {tokens: entry_for(shipped, tokens) for tokens in sizes}, True


def hints(shape: MoeShape, sizes: list[int]) -> list[Table]:
    """Configs to try first: vLLM's defaults, which may beat its shipped file, then the most similar shipped files."""
    wanted = name_parts(file_name(shape))

    def distance(path: Path) -> float:
        parts = name_parts(path.name)
        sizes_apart = sum(abs(math.log2(int(parts[part]) / int(wanted[part]))) for part in ("E", "N"))
        same_vendor = ("AMD" in parts["device_name"]) == ("AMD" in wanted["device_name"])
        penalties = {"device_name": 2 if same_vendor else 20, "dtype": 6, "block_shape": 3, "backend": 100}
        return sizes_apart + sum(penalty for part, penalty in penalties.items() if parts.get(part) != wanted.get(part))

    shipped = Path(str(kernel.__file__)).with_name("configs").glob("E=[0-9]*,N=[0-9]*,device_name=*.json")
    tables = [_defaults(shape, sizes)]
    for path in sorted(sorted(path for path in shipped if path.name != file_name(shape)), key=distance)[:NEIGHBOURS]:
        with suppress(Refusal):
            tables.append(read_table(path))
    return tables


def _defaults(shape: MoeShape, sizes: Iterable[int]) -> Table:
    layer = (shape.E, shape.N, shape.K, shape.topk, shape.weights.label, shape.weights.block_list)
    return {tokens: kernel.get_default_config(tokens, *layer) for tokens in sizes}
