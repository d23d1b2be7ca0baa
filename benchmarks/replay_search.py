"""The regret of each search strategy against exhaustive search, on sweeps from record_sweep.py.

    python benchmarks/replay_search.py SWEEP.json.gz... [--trials 30] [--seeds 20]

A search sees the first pass. Its choices are scored on the second, against the choices of exhaustive search, so that
luck in one timing earns nothing. Regret is the mean over batch sizes and seeds.
"""

import argparse
import asyncio
import gzip
import json
import math
import tempfile
from pathlib import Path
from statistics import fmean

import ray
from omegaconf import OmegaConf

from amdllm.core.cluster.connection import embedded
from amdllm.tuning.journal import Journal
from amdllm.tuning.moe.replay import parse_recording, replay_backend
from amdllm.tuning.pool import NodeSpec, open_pools
from amdllm.tuning.search import SEARCHES
from amdllm.tuning.session import SearchSession
from amdllm.tuning.trials import key_of


async def regrets(content: dict, trials: int, seeds: int) -> dict[str, float]:
    recording = parse_recording(content)
    backend, sizes = replay_backend(recording), tuple(recording.default_us)
    again = {key_of(row["config"]): row["us_again"] for row in content["rows"]}
    default = [content["default_us_again"][str(tokens)] for tokens in sizes]
    here = NodeSpec(ray.get_runtime_context().get_node_id(), "this machine", runners=1, compilers=0, gpus_per_runner=0)
    async with open_pools([here], backend, sizes, {}, 60, print) as (pool,):
        info = pool.info
        baselines = {tokens: info.baselines[tokens] for tokens in sizes}

        async def second_pass_us(name: str, trials: float, seed: int) -> list[float]:
            search = SEARCHES[name](backend.space(info.stack), baselines, info.hints, recording.shape, trials, seed)
            with tempfile.TemporaryDirectory() as scratch:
                journals = Journal(Path(scratch, "trials")), Journal(Path(scratch, "rebenchmarks"))
                choices = await SearchSession(pool, search, *journals, on_change=lambda: None).run(budget_s=None)
            return [
                us
                if choices[tokens].config == baselines[tokens]
                else again[key_of(choices[tokens].config)][str(tokens)]
                for tokens, us in zip(sizes, default, strict=True)
            ]

        exhaustive = await second_pass_us("exhaustive", math.inf, 0)
        runs = {
            name: [await second_pass_us(name, trials, seed) for seed in range(seeds)] for name in ("random", "guided")
        }
    return {
        name: fmean(us / best - 1 for times in all_times for us, best in zip(times, exhaustive, strict=True))
        for name, all_times in ({"default": [default]} | runs).items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    with embedded(OmegaConf.create({"ray_kwargs": {"ray_init": {}}}), {}):
        for path in arguments.sweeps:
            found = asyncio.run(
                regrets(json.loads(gzip.decompress(path.read_bytes())), arguments.trials, arguments.seeds)
            )
            print(path.name, *(f"{name} {regret:.2%}" for name, regret in found.items()), sep="  ")
