"""The command's side of tuning GEMMs: place the workers, run the session, and write the table."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from amdllm.cluster.connection import connected
from amdllm.planning.gemms import GemmPlan
from amdllm.problems import RunFailure, counted
from amdllm.runs.bar import Bar
from amdllm.runs.tuning import KernelRun
from amdllm.tuned.gemm.ranking import ranked
from amdllm.tuned.gemm.shape import GemmShape
from amdllm.tuned.gemm.table import GEMMS
from amdllm.tuning.driver import posts_for
from amdllm.tuning.gemm import start_bench
from amdllm.tuning.gemm.outcomes import GemmBriefing
from amdllm.tuning.gemm.results import write_results
from amdllm.tuning.gemm.session import KERNEL, GemmSession
from amdllm.tuning.journal import Journal
from amdllm.tuning.pool import open_pools
from amdllm.tuning.trials import Workers

# TunableOp's variables would outrank the bench's calls, and a log of each call would be timed with it.
WORKER_ENV = {
    "PYTORCH_TUNABLEOP_ENABLED": "0", "PYTORCH_TUNABLEOP_TUNING": "1", "PYTORCH_TUNABLEOP_RECORD_UNTUNED": "0",
    "HIPBLASLT_LOG_MASK": "0", "AITER_TUNE_GEMM": "0", "VLLM_BATCH_INVARIANT": "0",
}  # fmt: skip


def tune_gemms(plan: GemmPlan, run: KernelRun, bar: Bar, bench: Callable[[], Any] = start_bench) -> dict[str, Any]:
    """Returns the evidence for the table."""
    with connected(plan.config, plan.ray_start_env):
        bar.say("starting the workers")
        try:
            return asyncio.run(_tune(plan, run, bar, Workers(bench, None)))
        except RunFailure as failure:
            raise RunFailure(f"{failure}\n  log: {run.log}") from None


async def _tune(plan: GemmPlan, run: KernelRun, bar: Bar, workers: Workers) -> dict[str, Any]:
    settings, posts = plan.config.tune, posts_for(plan)
    async with open_pools(posts, workers, (), plan.env | WORKER_ENV, settings.shape_timeout_s, bar.notice) as pools:
        pool, briefing = pools[0], cast(GemmBriefing, pools[0].briefing)
        for station in (station for other in pools[1:] for station in other.stations):
            bar.notice(f"{station.post.name} will stay idle: a table holds for one GPU and one build of the libraries.")
        run.note_workers([{"role": "bench", "gpus": pool.gpus, **vars(briefing.stack)}])
        session = GemmSession(pool, Journal(run.path / "trials.jsonl", KERNEL), settings.shape_timeout_s)
        _introduce(bar, briefing, pool.gpus, session)
        calls = plan.calls_for(briefing.stack.library)
        shapes, top = ranked(calls, "time", plan.config.platform), min(plan.top, len(calls))

        def report(done: int, shape: GemmShape) -> None:
            run.update(step=len(session.results))
            bar.move(done, top)
            bar.say(f"shape {done}/{top}", f"{shape}: {session.results[shape].outcome}")

        await session.run(shapes, top, settings.budget_s, report)
    return write_results(run.path / GEMMS, briefing, session.results, calls, max(post.benches for post in posts))


def _introduce(bar: Bar, briefing: GemmBriefing, gpus: int, session: GemmSession) -> None:
    stack = briefing.stack
    bar.console.print(f"{stack.device_name}: {counted(gpus, 'GPU')}, through {stack.library}")
    if session.results:
        bar.console.print(f"resumed after {len(session.results):,} shapes")
    if session.stale:
        bar.notice(f"{session.stale:,} earlier results are stale: they are of another GPU or build of the libraries.")
    if session.unreadable:
        bar.notice(f"{session.unreadable} lines of trials.jsonl cannot be read, and are passed over.")
