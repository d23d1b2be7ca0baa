"""One actor for each GPU of every node, with CPU workers beside them that compile ahead."""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray

from amdllm.cluster.pinning import pinned_to
from amdllm.problems import RunFailure
from amdllm.tuned.tables import Config
from amdllm.tuning.crew import START_TIMEOUT_S, Crew, CrewGoneError, WorkerLostError
from amdllm.tuning.trials import Briefing, Failure, Rounds, Stack, Workers

NODE_TIMEOUT_S = 60  # Longer than Ray takes to declare a silent node dead.


@dataclass(frozen=True)
class Post:
    """A node, and the workers that it gets."""

    ray_id: str
    name: str
    benches: int
    compilers: int
    gpus_each: int = 1


class Station:
    """A node's workers. They share its Triton cache, so a candidate is compiled where it will be timed."""

    briefing: Briefing

    def __init__(self, post: Post, backend: Workers, env: Mapping[str, str], notify: Callable[[str], None]) -> None:
        def on_shrink(why: str) -> None:
            notify(f"A GPU of {post.name} is left out: {why}")

        self.post, self.load = post, 0
        self._here = {"scheduling_strategy": pinned_to(post.ray_id), "num_cpus": 0}
        options = self._here | {"runtime_env": {"env_vars": dict(env)}}
        self.benches = Crew(backend.bench, post.benches, options | {"num_gpus": post.gpus_each}, on_shrink)
        self.compilers = None
        if backend.compiler and post.compilers:
            self.compilers = Crew(backend.compiler, post.compilers, options | {"num_cpus": 1})

    async def compile(self, tokens: int, config: Config, timeout_s: float) -> Failure | None:
        if self.compilers:
            with suppress(CrewGoneError):  # The bench then compiles for itself.
                arguments = (self.briefing.stack, tokens, config)
                return await self.compilers.call("compile", *arguments, timeout_s=timeout_s, retries=1)
        return None

    async def warm(self, tokens: int, config: Config, timeout_s: float) -> None:
        """For a config that is timed whatever the compiler thinks of it."""
        with suppress(WorkerLostError):
            await self.compile(tokens, config, timeout_s)

    async def run(self, function: Callable[..., Any], *args: Any, timeout_s: float = NODE_TIMEOUT_S) -> bool:
        """Whether the node is there to do it."""
        try:
            await asyncio.wait_for(ray.remote(function).options(**self._here).remote(*args), timeout_s)
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return True

    def close(self, why: str) -> None:
        for crew in filter(None, (self.benches, self.compilers)):
            crew.disband(why)


class Pool:
    """The stations of one stack. Each call goes to the one with the least to do."""

    def __init__(self, stations: list[Station], timeout_s: float, notify: Callable[[str], None]) -> None:
        self.stations, self.briefing = stations, stations[0].briefing
        self._timeout_s, self._notify = timeout_s, notify

    @property
    def gpus(self) -> int:
        return sum(station.post.benches for station in self.stations)

    @property
    def width(self) -> int:
        """The trials that must be under way for no worker to wait."""
        return sum(2 * station.post.benches + station.post.compilers for station in self.stations)

    async def time(self, tokens: int, config: Config, may_drop: bool = True) -> float | Failure:
        async def work(station: Station) -> Any:
            if failure := await (station.compile if may_drop else station.warm)(tokens, config, self._timeout_s):
                return failure
            return await station.benches.call("time", tokens, config, timeout_s=self._timeout_s)

        return await self._somewhere(work)

    async def duel(self, tokens: int, challenger: Config, baseline: Config) -> Rounds | Failure:
        async def work(station: Station) -> Any:
            for config in (challenger, baseline):
                await station.warm(tokens, config, self._timeout_s)
            # Both have run before, so a first death is more likely chance than their doing.
            return await station.benches.call(
                "duel", tokens, challenger, baseline, timeout_s=self._timeout_s, retries=1
            )

        return await self._somewhere(work)

    async def call(self, method: str, *args: Any) -> Any:
        """For a bench that compiles nothing ahead. A Failure if the call hangs or ends its worker."""
        return await self._somewhere(lambda station: station.benches.call(method, *args, timeout_s=self._timeout_s))

    async def _somewhere(self, work: Callable[[Station], Any]) -> Any:
        """A candidate is blamed for a lost worker only if the node lives on. Otherwise it runs again elsewhere."""
        while self.stations:
            station = min(self.stations, key=lambda station: station.load / station.post.benches)
            station.load += 1
            try:
                return await work(station)
            except WorkerLostError as lost:
                if station in self.stations and await station.run(_nothing):
                    return lost.failure
                self._give_up(station, "it no longer answers")
            except CrewGoneError as gone:
                self._give_up(station, str(gone))
            finally:
                station.load -= 1
        raise RunFailure(f"No worker with a {self.briefing.stack.device_name} is left. The same run.dir resumes.")

    def _give_up(self, station: Station, why: str) -> None:
        if station in self.stations:
            self.stations.remove(station)
            station.close(why)
            self._notify(f"{station.post.name} is lost ({why}). Its trials go to the other nodes.")


@asynccontextmanager
async def open_pools(
    posts: Sequence[Post],
    backend: Workers,
    batch_sizes: tuple[int, ...],
    env: Mapping[str, str],
    timeout_s: float,
    notify: Callable[[str], None],
) -> AsyncIterator[list[Pool]]:
    """A pool for each stack that the nodes have, the largest first."""
    cache = f"/tmp/amdllm-triton-{uuid.uuid4().hex}"  # A cache that an earlier crash spoilt would fail every trial.
    stations = [Station(post, backend, {"TRITON_CACHE_DIR": cache, **env}, notify) for post in posts]
    try:
        faults = await asyncio.gather(*(_brief(station, batch_sizes, notify) for station in stations))
        by_stack: dict[Stack, list[Station]] = {}
        for station, fault in zip(stations, faults, strict=True):
            if fault is None:
                by_stack.setdefault(station.briefing.stack, []).append(station)
            elif not all(faults):
                notify(fault)
        if not by_stack:
            raise RunFailure(str(faults[0]))
        yield sorted((Pool(group, timeout_s, notify) for group in by_stack.values()), key=lambda pool: -pool.gpus)
    finally:
        for station in stations:
            station.close("tuning has ended")
        if backend.compiler:
            await asyncio.gather(*(station.run(shutil.rmtree, cache, True, timeout_s=10) for station in stations))


async def _brief(station: Station, batch_sizes: tuple[int, ...], notify: Callable[[str], None]) -> str | None:
    """Returns why the node cannot take part."""
    try:
        station.briefing = await station.benches.call("brief", batch_sizes, timeout_s=START_TIMEOUT_S, retries=1)
    except (CrewGoneError, WorkerLostError) as cause:
        station.close("it has no working GPU")
        return f"The GPUs of {station.post.name} cannot be used: {cause}"
    station.benches.only_on = station.briefing.stack
    if station.compilers:
        tokens = batch_sizes[0]
        try:
            arguments = (station.briefing.stack, tokens, station.briefing.baselines[tokens])
            failure = await station.compilers.call("compile", *arguments, timeout_s=START_TIMEOUT_S)
            fault = failure.detail if failure and failure.kind != "dropped" else None
        except (CrewGoneError, WorkerLostError) as cause:
            fault = str(cause)
        if fault:
            station.compilers.disband(fault)
            notify(f"The CPUs of {station.post.name} cannot compile vLLM's own config, so its GPUs compile ({fault}).")
    return None


def _nothing() -> None:
    pass
