"""The tuner's Ray actors: a runner for each GPU of every node, and compilers that work ahead on the node's CPUs.

A RunnerPool spreads trials over the NodeWorkers of one stack, and each of those has an ActorPool of either kind.
Ray is imported late, because it reads the variables that `connected` sets, such as the one for loopback, on import.
"""

import asyncio
import os
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from amdllm.core.cluster.nodes import pinned_to
from amdllm.core.hardware.gpus import settle_masks_if_planned
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import RunFailure
from amdllm.tuned_files.moe.files import Config
from amdllm.tuning.trials import Failure, Rounds, RunnerInfo, Stack, UnusableGpuError, WorkerFactories

START_TIMEOUT_S = 300
NODE_TIMEOUT_S = 60  # Longer than Ray takes to declare a silent node dead.
COMPILERS_PER_GPU, MAX_COMPILERS = 14, 48  # Each holds a copy of torch and vLLM.


@dataclass(frozen=True)
class NodeSpec:
    """A node, and how many workers of each kind it gets."""

    ray_id: str
    name: str
    runners: int
    compilers: int
    gpus_per_runner: int = 1


def node_specs(resources: Resources | None) -> list[NodeSpec]:
    """A runner for each GPU. A replay has no resources, and gets one runner, so that its order is repeatable."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    if resources is None:
        return [NodeSpec(here, "this machine", runners=1, compilers=0, gpus_per_runner=0)]
    specs = []
    for node, gpus in zip(resources.nodes, resources.gpus, strict=True):
        # A core is left for each runner, whose launches must not wait, and one for the search.
        spare_cores = min(node.cores, node.ray_cpus or node.cores) - gpus - 1
        compilers = max(min(spare_cores, COMPILERS_PER_GPU * gpus, MAX_COMPILERS), 1)
        specs.append(NodeSpec(node.ray_id or here, node.name, gpus, compilers))
    return specs


@asynccontextmanager
async def open_pools(
    specs: Sequence[NodeSpec],
    factories: WorkerFactories,
    batch_sizes: tuple[int, ...],
    env: Mapping[str, str],
    timeout_s: float,
    notify: Callable[[str], None],
) -> AsyncIterator[list["RunnerPool"]]:
    """Start the workers, and yield a pool for each stack that the nodes have, the largest first."""
    cache = f"/tmp/amdllm-triton-{uuid.uuid4().hex}"  # A cache that an earlier crash corrupted would fail every trial.
    nodes = [NodeWorkers(spec, factories, {"TRITON_CACHE_DIR": cache, **env}, notify) for spec in specs]
    try:
        faults = await asyncio.gather(*(node.probe(batch_sizes) for node in nodes))
        by_stack: dict[Stack, list[NodeWorkers]] = {}
        for node, fault in zip(nodes, faults, strict=True):
            if fault is None:
                by_stack.setdefault(node.info.stack, []).append(node)
            elif not all(faults):
                notify(fault)
        if not by_stack:
            raise RunFailure(str(faults[0]))
        pools = (RunnerPool(group, timeout_s, notify) for group in by_stack.values())
        yield sorted(pools, key=lambda pool: -pool.gpus)
    finally:
        for node in nodes:
            node.close("tuning has ended")
        if factories.compiler:
            await asyncio.gather(*(node.run_task(shutil.rmtree, cache, True, timeout_s=10) for node in nodes))


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Like `asyncio.gather`, but the first failure cancels the rest. Unlike a TaskGroup, it raises that unwrapped."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class RunnerPool:
    """The workers of all nodes that have one stack. Each call goes to the least loaded node."""

    def __init__(self, nodes: list["NodeWorkers"], timeout_s: float, notify: Callable[[str], None]) -> None:
        self.nodes, self.info = nodes, nodes[0].info
        self._timeout_s, self._notify = timeout_s, notify

    @property
    def gpus(self) -> int:
        return sum(node.spec.runners for node in self.nodes)

    @property
    def concurrency(self) -> int:
        """How many trials must be in flight to keep every worker busy."""
        return sum(2 * node.spec.runners + node.spec.compilers for node in self.nodes)

    async def time(self, tokens: int, config: Config, may_drop: bool = True) -> float | Failure:
        """Compile a config and time it. Unless `may_drop`, it is timed even if the compiler rejects it."""

        async def work(node: NodeWorkers) -> Any:
            if failure := await (node.compile if may_drop else node.warm_cache)(tokens, config, self._timeout_s):
                return failure
            return await node.runners.call(lambda runner: runner.time(tokens, config), self._timeout_s)

        return await self._on_any_node(work)

    async def rebenchmark(self, tokens: int, challenger: Config, baseline: Config) -> Rounds | Failure:
        async def work(node: NodeWorkers) -> Any:
            for config in (challenger, baseline):
                await node.warm_cache(tokens, config, self._timeout_s)
            # Both configs have run before, so one crash is probably not their fault.
            return await node.runners.call(
                lambda runner: runner.rebenchmark(tokens, challenger, baseline), self._timeout_s, retries=1
            )

        return await self._on_any_node(work)

    async def call(self, function: Callable[[Any], Any], timeout_s: float | None = None) -> Any:
        """Run `function(runner)` with nothing compiled ahead. Returns a Failure if it hangs or kills its worker."""
        return await self._on_any_node(lambda node: node.runners.call(function, timeout_s or self._timeout_s))

    async def _on_any_node(self, work: Callable[["NodeWorkers"], Any]) -> Any:
        """A config is blamed for a lost worker only if the node survives. Otherwise it runs again on another."""
        while self.nodes:
            node = min(self.nodes, key=lambda node: node.load / node.spec.runners)
            node.load += 1
            try:
                return await work(node)
            except WorkerLostError as lost:
                if node in self.nodes and await node.run_task(_ping):
                    return lost.failure
                self._remove(node, "it no longer responds")
            except ActorPoolEmptyError as empty:
                self._remove(node, str(empty))
            finally:
                node.load -= 1
        raise RunFailure(f"No worker with a {self.info.stack.device_name} is left. The same run.dir resumes.")

    def _remove(self, node: "NodeWorkers", reason: str) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            node.close(reason)
            self._notify(f"{node.spec.name} is lost ({reason}). Its trials go to the other nodes.")


class NodeWorkers:
    """A node's runners and compilers. They share its Triton cache, so a config is compiled where it will be timed."""

    info: RunnerInfo  # Set by `probe`.

    def __init__(
        self, spec: NodeSpec, factories: WorkerFactories, env: Mapping[str, str], notify: Callable[[str], None]
    ) -> None:
        def on_shrink(reason: str) -> None:
            notify(f"A GPU of {spec.name} is left out: {reason}")

        self.spec, self.load, self._notify = spec, 0, notify
        self._placement = {"scheduling_strategy": pinned_to(spec.ray_id), "num_cpus": 0}
        options = self._placement | {"runtime_env": {"env_vars": dict(env)}}
        self.runners = ActorPool(
            factories.runner, spec.runners, options | {"num_gpus": spec.gpus_per_runner}, on_shrink
        )
        self.compilers = None
        if factories.compiler and spec.compilers:
            self.compilers = ActorPool(factories.compiler, spec.compilers, options | {"num_cpus": 1})

    async def probe(self, batch_sizes: tuple[int, ...]) -> str | None:
        """Ask a runner for its info, and check the compilers. Returns why the node cannot be used, if it cannot."""
        try:
            self.info = await self.runners.call(lambda runner: runner.describe(batch_sizes), START_TIMEOUT_S, retries=1)
        except (ActorPoolEmptyError, WorkerLostError) as cause:
            self.close("it has no working GPU")
            return f"The GPUs of {self.spec.name} cannot be used: {cause}"
        self.runners.required_stack = self.info.stack
        if self.compilers:
            await self._check_compilers(self.compilers, batch_sizes[0])
        return None

    async def compile(self, tokens: int, config: Config, timeout_s: float) -> Failure | None:
        if self.compilers:
            with suppress(ActorPoolEmptyError):  # The runner then compiles for itself.
                return await self.compilers.call(self._compile_call(tokens, config), timeout_s, retries=1)
        return None

    async def warm_cache(self, tokens: int, config: Config, timeout_s: float) -> None:
        """Compile a config and ignore any failure."""
        with suppress(WorkerLostError):
            await self.compile(tokens, config, timeout_s)

    async def run_task(self, function: Callable[..., Any], *args: Any, timeout_s: float = NODE_TIMEOUT_S) -> bool:
        """Run a Ray task on the node. Returns whether it succeeded."""
        import ray

        try:
            await asyncio.wait_for(ray.remote(function).options(**self._placement).remote(*args), timeout_s)
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return True

    def close(self, reason: str) -> None:
        for actors in filter(None, (self.runners, self.compilers)):
            actors.close(reason)

    async def _check_compilers(self, compilers: "ActorPool", tokens: int) -> None:
        """Stop the compilers if they fail on the baseline, as they would then fail every trial."""
        try:
            failure = await compilers.call(self._compile_call(tokens, self.info.baselines[tokens]), START_TIMEOUT_S)
            fault = failure.detail if failure and failure.kind != "dropped" else None
        except (ActorPoolEmptyError, WorkerLostError) as cause:
            fault = str(cause)
        if fault:
            compilers.close(fault)
            name = self.spec.name
            self._notify(f"The CPUs of {name} cannot compile the default config, so its GPUs compile ({fault}).")

    def _compile_call(self, tokens: int, config: Config) -> Callable[[Any], Failure | None]:
        stack = self.info.stack  # The function is pickled, so it must not refer to self.
        return lambda compiler: compiler.compile(stack, tokens, config)


class WorkerLostError(Exception):
    """A worker hung or died during a call, because of the call or because its whole node was lost."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.detail)
        self.failure = failure


class ActorPoolEmptyError(Exception):
    """No actor is left, and none could be started."""


class ActorPool:
    """Identical actors that take one call at a time. Unlike Ray's own pool, it replaces one that hangs or dies."""

    def __init__(
        self, factory: Callable[[], Any], size: int, options: dict[str, Any], on_shrink: Callable[[str], None] = print
    ) -> None:
        self.required_stack: Stack | None = None
        self._factory, self._options, self._on_shrink = factory, options, on_shrink
        self._actors: set[Any] = set()
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._startups: list[asyncio.Task] = []
        self._empty_reason: str | None = None
        for _ in range(size):
            self._start_actor()

    async def call(self, function: Callable[[Any], Any], timeout_s: float, retries: int = 0) -> Any:
        """Run `function(worker)` on an idle actor. A crash is retried `retries` times, and a hang never."""
        import ray

        while True:
            actor = await self._take_idle()
            try:
                result = await asyncio.wait_for(actor.call.remote(function, self.required_stack), timeout_s)
            except (ray.exceptions.RayError, TimeoutError) as cause:
                if isinstance(unusable := getattr(cause, "cause", None), UnusableGpuError):
                    self._shrink(actor, str(unusable))
                    continue
                failure, retries = _failure(cause, timeout_s), retries - 1
                if not self._empty_reason:
                    self._start_actor()
                self._kill(actor, failure.detail)
                if retries < 0 or failure.kind == "hung":
                    raise WorkerLostError(failure) from None
            else:
                self._idle.put_nowait(actor)
                await asyncio.sleep(0)  # Give the actor its next call before the caller processes this result.
                return result

    async def started(self) -> None:
        """Wait until every actor has started or failed to."""
        await asyncio.gather(*self._startups)

    def close(self, reason: str) -> None:
        for startup in self._startups:
            startup.cancel()
        for actor in list(self._actors):
            self._kill(actor, reason)

    async def _take_idle(self) -> Any:
        actor = await self._idle.get()
        if self._empty_reason:
            self._idle.put_nowait(None)  # Wake the next waiter too.
            raise ActorPoolEmptyError(self._empty_reason)
        return actor

    def _start_actor(self) -> None:
        import ray

        actor = ray.remote(TuningActor).options(**self._options).remote(self._factory)
        self._actors.add(actor)
        self._startups.append(asyncio.create_task(self._add_when_ready(actor)))

    async def _add_when_ready(self, actor: Any) -> None:
        import ray

        try:
            await asyncio.wait_for(actor.__ray_ready__.remote(), START_TIMEOUT_S)
        except TimeoutError:
            self._shrink(actor, f"no worker started within {START_TIMEOUT_S} s; another job may hold the node")
        except ray.exceptions.RayError as cause:
            print(cause)
            self._shrink(actor, _failure(cause, START_TIMEOUT_S).detail)
        else:
            self._idle.put_nowait(actor)

    def _shrink(self, actor: Any, reason: str) -> None:
        """Kill an actor without replacing it."""
        self._kill(actor, reason)
        if self._actors:
            self._on_shrink(reason)

    def _kill(self, actor: Any, reason: str) -> None:
        import ray

        ray.kill(actor)
        self._actors.discard(actor)
        if not self._actors and not self._empty_reason:
            self._empty_reason = reason
            self._idle.put_nowait(None)


class TuningActor:
    """The Ray actor that holds one worker: a runner or a compiler."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        settle_masks_if_planned(os.environ)
        self._worker = factory()

    def call(self, function: Callable[[Any], Any], required_stack: Stack | None) -> Any:
        if required_stack and self._worker.stack != required_stack:
            raise UnusableGpuError(f"this {self._worker.stack.device_name} differs from the node's first GPU")
        return function(self._worker)


def _failure(cause: Exception, timeout_s: float) -> Failure:
    import ray

    if isinstance(cause, ray.exceptions.RayTaskError):
        return Failure("crashed", f"{type(cause.cause).__name__}: {str(cause.cause).strip()}"[:300])
    if isinstance(cause, TimeoutError):
        return Failure("hung", f"timed out after {timeout_s:g} s")
    return Failure("crashed", str(cause).strip().splitlines()[-1][:300])


def _ping() -> None:
    pass
