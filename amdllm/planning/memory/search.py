"""The fastest settings that fit, among those that may be changed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from amdllm.planning.batches import MICRO_BATCH, divisors
from amdllm.planning.draft import ACTOR, REFERENCE, ROLLOUT
from amdllm.planning.lengths import BUDGET, CONTEXT, CRITIC_BUDGET
from amdllm.planning.memory.estimate import MODELS, SHARE, Load, Settings, cache_shortfall, estimate
from amdllm.planning.parallel import FSDP, TP

Changes = dict[str, Any]

BUDGETS = (131072, 98304, 65536, 49152, 32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048, 1024)
EFFICIENT_TOKENS = 8192  # A smaller micro-batch is taken to cost more than checkpointing or offload would.
PHASES = {ACTOR: ["update"], ROLLOUT: ["log_prob"], REFERENCE: ["reference"], "critic": ["values", "update_critic"]}
# From the cheapest to the dearest.
SWITCHES = (
    lambda role: f"{MODELS[role]}.enable_gradient_checkpointing",
    lambda role: f"{FSDP[role]}.optimizer_offload",
    lambda role: f"{FSDP[role]}.param_offload",
)


def fits(load: Load, settings: Settings, limit: float) -> bool:
    return not cache_shortfall(load, settings) and all(
        sum(p.values()) <= limit for p in estimate(load, settings).values()
    )


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return lambda key: changes[key] if key in changes else settings(key)


class Search:
    """A free key takes its best value. With `gives_way`, the others can move too, but only towards less memory."""

    def __init__(self, load: Load, settings: Settings, is_free: Callable[[str], bool], rollout_sizes: Sequence[int]):
        self.load, self.settings, self.is_free, self.rollout_sizes = load, settings, is_free, rollout_sizes

    def best(self, limit: float, gives_way: bool) -> Changes | None:
        for least_tokens in (EFFICIENT_TOKENS, 0):
            for switches in self._switches(gives_way):
                batches = self._batches(switches, limit, least_tokens, gives_way)
                for rollout in self._rollouts(gives_way) if batches is not None else ():
                    if fits(self.load, changed(self.settings, changes := switches | (batches or {}) | rollout), limit):
                        return changes
        return None

    def _switches(self, gives_way: bool) -> Iterator[Changes]:
        trained = [role for role in ("critic", ACTOR) if role in self.load.sizes]
        keys = [switch(role) for switch in reversed(SWITCHES) for role in reversed(trained)]

        def values(key: str) -> list[bool]:
            now = bool(self.settings(key))
            return [False, True] if self.is_free(key) or (gives_way and not now) else [now]

        return (dict(zip(keys, chosen, strict=True)) for chosen in product(*map(values, keys)))

    def _batches(self, switches: Changes, limit: float, least_tokens: int, gives_way: bool) -> Changes | None:
        """The passes do not meet, so each gets the largest micro-batch that fits its own phases."""
        chosen = {}
        for role in self.load.shares:
            key, sizes = self._sizes(role, least_tokens, gives_way)
            phases = (estimate(self.load, changed(self.settings, switches | {key: size})) for size in sizes)
            fitting = (all(sum(found.get(name, {}).values()) <= limit for name in PHASES[role]) for found in phases)
            size = next((size for size, is_within in zip(sizes, fitting, strict=True) if is_within), None)
            if size is None:
                return None
            chosen[key] = size
        return chosen

    def _sizes(self, role: str, least_tokens: int, gives_way: bool) -> tuple[str, list[int]]:
        load = self.load
        each = math.ceil(load.sequence_tokens / load.sequence_shards[role])
        if load.is_dynamic[role]:
            key, unit, whole = BUDGET[role], 1, load.shares[role] * each
            now = self.settings(key) or CRITIC_BUDGET
            ladder = [size for size in BUDGETS if size > each] + [each]
            enough = min((size for size in ladder if size >= whole), default=ladder[0])
            ladder = [size for size in ladder if size <= enough]
        else:
            key, unit, ladder = MICRO_BATCH[role], each, divisors(load.shares[role])[::-1]
            now = self.settings(key)
        if not (self.is_free(key) and load.is_dynamic[role]):
            ladder = [now] + [size for size in ladder if size < now and (gives_way or self.is_free(key))]
        return key, [size for size in ladder if size * unit >= min(least_tokens, ladder[0] * unit)]

    def _rollouts(self, gives_way: bool) -> Iterator[Changes]:
        """A shorter context costs nothing, then comes the nearest share of the GPU, and then more GPUs."""

        def options(key: str, others: Sequence[Any]) -> list[Any]:
            return [self.settings(key), *(others if gives_way or self.is_free(key) else ())]

        shares = sorted((step / 20 for step in range(2, 19)), key=lambda share: abs(share - self.settings(SHARE)))
        larger = [size for size in self.rollout_sizes if size > self.settings(TP) and gives_way]
        choices = [self.settings(TP), *larger], options(SHARE, shares), options(CONTEXT, [self.load.sequence_tokens])
        return (dict(zip((TP, SHARE, CONTEXT), values, strict=True)) for values in product(*choices))
