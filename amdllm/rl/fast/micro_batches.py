"""Micro-batches that keep a prompt's responses together, and leave out samples that have no gradient."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from amdllm.patches.verl_workers import micro_batches_from
from amdllm.rl.config import is_wanted
from amdllm.rl.fast import losses, shortcuts
from amdllm.rl.fast.shared_prompts import Sample, samples_of
from amdllm.tuned_path.model import TunedModel

PARTS = ("shared_prompts", "skip_zero_gradients", "reuse_log_probs")
SAVED_WIDTHS = 8  # A layer keeps at least this many hidden sizes of a token for the backward pass.


@dataclass(frozen=True)
class Budget:
    """A micro-batch holds `limit` samples, or with `in_tokens` that many tokens."""

    limit: int
    in_tokens: bool
    repeat_share: float = 1.0  # What a prefix token costs if the sample before has the same prefix.

    def cost(self, sample: Sample, before: Sample | None) -> float:
        share = self.repeat_share if before and before.prefix == sample.prefix else 1
        return share * sample.prefix_tokens + sample.own_tokens + 1 if self.in_tokens else 1


def split(
    samples: Sequence[Sample], idle: Collection[int], budget: Budget, max_over_ranks: Callable[[int], int]
) -> list[list[int]]:
    """The rows of each micro-batch, about equal in cost.

    `idle` rows have no gradient, and are left out. But FSDP needs every rank to run as many micro-batches as the
    busiest, and the optimizer needs a gradient even if it is zero, so the shortest idle rows make up the number.
    """
    groups: dict[bytes, list[Sample]] = {}
    for sample in samples:
        if sample.row not in idle:
            groups.setdefault(sample.prefix, []).append(sample)
    busy = [sample for group in groups.values() for sample in group]
    count = max_over_ranks(max(len(_fill(busy, budget, budget.limit)), 1))
    even_limit = bisect_left(range(budget.limit), True, key=lambda limit: len(_fill(busy, budget, limit)) <= count)
    runs = _fill(busy, budget, even_limit)
    while len(runs) < min(count, len(busy)):
        longest = max(runs, key=len)
        runs.append(longest[len(longest) // 2 :])
        del longest[len(longest) // 2 :]
    spare = sorted((samples[row] for row in idle), key=lambda sample: sample.prefix_tokens + sample.own_tokens)
    runs += [[sample] for sample in spare[: count - len(runs)]]
    return [[sample.row for sample in run] for run in runs]


def _fill(samples: Sequence[Sample], budget: Budget, limit: int) -> list[list[Sample]]:
    runs: list[list[Sample]] = []
    left = 0.0
    for sample in samples:
        if runs and (cost := budget.cost(sample, runs[-1][-1])) <= left:
            runs[-1].append(sample)
            left -= cost
        else:
            runs.append([sample])
            left = limit - budget.cost(sample, None)
    return runs


class GroupedMicroBatches(FSDPEngineWithLMHead):
    device: torch.device
    tuned: TunedModel
    shares_prompts_of: Callable[[TensorDict], bool]

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable | None, forward_only: bool = False
    ) -> Any:
        actor = losses.config_of(loss_function)
        any_split_will_do = shortcuts.is_sum_over_samples(actor) if actor else loss_function is None
        is_bound = self.use_ulysses_sp or _setting(data, "force_group_size", 1) > 1
        if is_bound or not any_split_will_do or not any(map(is_wanted, PARTS)):
            return super().forward_backward_batch(data, loss_function, forward_only)

        idle: set[int] = set()
        needs_every_row = forward_only or _setting(data, "return_model_output") or _setting(data, "calculate_entropy")
        if is_wanted("skip_zero_gradients") and not needs_every_row and shortcuts.follows_advantage_alone(actor):
            idle = losses.rows_without_advantage(data)
        rows = split(self.samples(data), idle, self._budget(data), self._max_over_ranks)
        data = data.select(*data.keys())  # `copy` would also clone each setting.
        tu.assign_non_tensor(data, use_dynamic_bsz=True)  # Only then does verl put the outputs back in order.
        with micro_batches_from(lambda data: ([tu.index_select_tensor_dict(data, run) for run in rows], rows)):
            outputs = super().forward_backward_batch(data, loss_function, forward_only)
        if idle:
            _count_as_unclipped(outputs["metrics"], data["response_mask"], [row for run in rows for row in run])
        return outputs

    def samples(self, data: TensorDict) -> list[Sample]:
        ids = (getattr(self.tuned.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        return samples_of(data, [each for each in ids if each is not None])

    def _budget(self, data: TensorDict) -> Budget:
        if not _setting(data, "use_dynamic_bsz", True):
            return Budget(data["micro_batch_size_per_gpu"], in_tokens=False)
        repeat_share = 1.0
        if self.shares_prompts_of(data) and (size := self.tuned.size):  # A repeated prefix costs its keys and values.
            repeat_share = 2 * size.kv_width / max(size.query_width, size.hidden) / SAVED_WIDTHS
        return Budget(data["max_token_len_per_gpu"], in_tokens=True, repeat_share=repeat_share)

    def _max_over_ranks(self, count: int) -> int:
        largest = torch.tensor(count, device=self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.get_data_parallel_group())
        return int(largest)


def _setting(data: TensorDict, name: str, default: Any = None) -> Any:
    return tu.get_non_tensor_data(data, name, default)


def _count_as_unclipped(metrics: dict[str, Any], masks: torch.Tensor, rows_run: list[int]) -> None:
    """Rescale verl's clip fractions to all tokens. A skipped token has no advantage, and so is never clipped."""
    tokens = [int(mask.sum()) for mask in masks.unbind()]
    share_run = sum(tokens[row] for row in rows_run) / max(sum(tokens), 1)
    for name, metric in metrics.items():
        if "clipfrac" in name:
            metric.values = [value * share_run for value in metric.values]
