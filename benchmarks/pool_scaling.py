"""How close the pool comes to a linear speed-up, with the tests' runners, which sleep instead of using a GPU.

    PYTHONPATH=. python benchmarks/pool_scaling.py [--actors 8] [--sleep-s 0.1]

The guided search, the journal and rebenchmarking are real. The actors' start is not counted.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import ray
from omegaconf import OmegaConf

from amdllm.core.cluster.connection import embedded
from amdllm.tuned_files.moe.files import LADDER
from amdllm.tuning.journal import Journal
from amdllm.tuning.moe.backend import moe_space
from amdllm.tuning.pool import NodeSpec, open_pools
from amdllm.tuning.search import GuidedSearch
from amdllm.tuning.session import SearchSession
from tests.support.experts import QWEN3_SHAPE
from tests.support.made_up_timings import sleeping_backend, stack

TRIALS = 40


async def trials_per_s(actors: int, sleep_s: float) -> float:
    space = moe_space(QWEN3_SHAPE, stack(backend="hip", arch="gfx942"))
    here = NodeSpec(ray.get_runtime_context().get_node_id(), "this machine", actors, compilers=0, gpus_per_runner=0)
    async with open_pools([here], sleeping_backend(space, sleep_s=sleep_s), LADDER, {}, 60, print) as (pool,):
        await pool.nodes[0].runners.started()
        search = GuidedSearch(space, pool.info.baselines, [], QWEN3_SHAPE, TRIALS, seed=0)
        with tempfile.TemporaryDirectory() as scratch:
            session = SearchSession(
                pool, search, Journal(Path(scratch, "a")), Journal(Path(scratch, "b")), lambda: None
            )
            start = time.monotonic()
            await session.run(budget_s=None)
            return session.done / (time.monotonic() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--actors", type=int, default=8)
    parser.add_argument("--sleep-s", type=float, default=0.1)
    arguments = parser.parse_args()
    with embedded(OmegaConf.create({"ray_kwargs": {"ray_init": {}}}), {}):
        one, many = (asyncio.run(trials_per_s(actors, arguments.sleep_s)) for actors in (1, arguments.actors))
    print(f"1 actor: {one:.1f} trials/s; {arguments.actors}: {many:.1f}, {many / one / arguments.actors:.0%} of linear")
