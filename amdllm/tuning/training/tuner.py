"""Tune the trainer's six grouped GEMMs, one after the other, and write their tiles."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from amdllm.core.console import ProgressBar
from amdllm.core.problems import Refusal
from amdllm.kernels.experts_tiles import default_tiles
from amdllm.tuned_files.moe.files import Config, Table
from amdllm.tuned_files.training import GEMMS, TILES_FILE, TILES_FORMAT, TrainingTiles
from amdllm.tuning.journal import REBENCHMARKS_FILE, TRIALS_FILE, Journal
from amdllm.tuning.moe.plan import TuningPlan
from amdllm.tuning.pool import RunnerPool, gather_or_cancel, node_specs, open_pools
from amdllm.tuning.rebenchmark import Choice
from amdllm.tuning.run import TuningRun
from amdllm.tuning.search import SEARCHES
from amdllm.tuning.session import SearchSession
from amdllm.tuning.training.backend import GEMM
from amdllm.tuning.trials import Backend, Failure, Rounds


class GemmPool(RunnerPool):
    """A pool's workers, asked about one of the GEMMs."""

    def __init__(self, pool: RunnerPool, gemm: int) -> None:
        vars(self).update(vars(pool))  # With the same list of nodes, so that one that is lost stays lost.
        self._which, default = {GEMM: gemm}, default_tiles(str(pool.info.stack.arch))[gemm].as_config()
        self.info = replace(pool.info, baselines=dict.fromkeys(pool.info.baselines, default))

    async def time(self, tokens: int, config: Config, may_drop: bool = True) -> float | Failure:
        return await super().time(tokens, config | self._which, may_drop)

    async def rebenchmark(self, tokens: int, challenger: Config, baseline: Config) -> Rounds | Failure:
        return await super().rebenchmark(tokens, challenger | self._which, baseline | self._which)


async def tune_training(plan: TuningPlan, run: TuningRun, bar: ProgressBar, backend: Backend) -> None:
    assert plan.training, "the plan decides whether to call this"
    bar.say("starting the workers for the trainer's kernels")
    arguments = (node_specs(plan.resources), backend, plan.training.tokens, plan.env, plan.config.tune.timeout_s)
    async with open_pools(*arguments, bar.notice) as pools:
        largest = {str(pool.info.stack.arch): pool for pool in reversed(pools)}
        found = await gather_or_cancel(_tune_gemms(plan, run, bar, backend, pool) for pool in largest.values())
    evidence = dict(zip(largest, found, strict=True))
    with suppress(Refusal):  # A damaged file is rewritten: the journals have all of its data.
        earlier = TrainingTiles.find(run.path)
        evidence |= {name: entry for name, entry in earlier.evidence.items() if name not in evidence} if earlier else {}
    run.write_json(
        TILES_FILE, {"format": TILES_FORMAT, "shape": plan.training.shape.as_json(), "architectures": evidence}
    )


async def _tune_gemms(plan: TuningPlan, run: TuningRun, bar: ProgressBar, backend: Backend, pool: RunnerPool) -> Any:
    assert plan.training
    settings, stack = plan.config.tune, pool.info.stack
    space, choices = backend.space(stack), dict[str, dict[int, Choice]]()
    for number, gemm in enumerate(GEMMS):
        bar.move(number, len(GEMMS))
        bar.say(f"the trainer's GEMM {number + 1}/{len(GEMMS)}: {gemm}")
        own = GemmPool(pool, number)
        hints: list[Table] = [{size: choice.config for size, choice in each.items()} for each in choices.values()]
        search = SEARCHES[settings.search](
            space, own.info.baselines, hints[::-1], plan.training.shape, plan.trials, settings.seed
        )
        trials, rebenchmarks = (
            Journal(run.path / name, f"training {gemm}") for name in (TRIALS_FILE, REBENCHMARKS_FILE)
        )
        session = SearchSession(own, search, trials, rebenchmarks, on_change=lambda: None)
        choices[gemm] = await session.run(plan.budget_s and plan.budget_s / len(GEMMS))
    return {
        "device": {"name": stack.device_name, "compute_units": stack.compute_units},
        "versions": {"triton": stack.triton, "triton_build": stack.triton_build, "torch": stack.torch},
        "stack": stack.id,
        "routing": plan.routing_name,
        "tokens": {str(size): {gemm: asdict(choices[gemm][size]) for gemm in GEMMS} for size in plan.training.tokens},
    }
