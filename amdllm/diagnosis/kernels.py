"""Check and time every kernel on every free GPU, at the sizes of Qwen3-30B-A3B."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amdllm.core.cluster.nodes import pinned_to, ray_fault
from amdllm.core.hardware.gpus import settle_masks_if_planned
from amdllm.core.hardware.node import Node
from amdllm.core.problems import Problem, counted, error, first_line, warning
from amdllm.diagnosis.checks import REPORT_FIX, Check
from amdllm.models.size import GatedDelta

OPERATIONS = (
    "attention", "head", "RMSNorm", "Gemma RMSNorm", "SwiGLU", "rotary", "AdamW", "experts",
    "convolution", "delta rule",
)  # fmt: skip
MODEL = {"hidden": 2048, "inner": 6144, "heads": 32, "kv_heads": 4, "width": 128, "vocabulary": 151936, "sliding": True}
EXPERTS = {"experts": 128, "top_k": 8, "inner": 768}
DELTA = GatedDelta(layers=1, key_heads=16, heads=16, key_width=128, value_width=128, taps=4)  # Qwen3.5-2B's.
SLOW_GPU = 1.5  # Times the fastest GPU's time.


@dataclass(frozen=True)
class Outcome:
    """What became of one operation's contenders on one GPU."""

    seconds: dict[str, float] = field(default_factory=dict)  # Of those that passed, in the order of preference.
    failures: dict[str, str] = field(default_factory=dict)
    crash: str | None = None


class KernelTester:
    """A Ray actor that checks and times the kernels on its GPU."""

    def __init__(self) -> None:
        settle_masks_if_planned(os.environ)

    def test(self, operation: str, device_name: str = "cuda:0") -> Outcome:
        import torch

        from amdllm.kernels import contenders

        device = torch.device(device_name)
        dtype = torch.float16 if device.type == "cpu" else torch.bfloat16  # Triton's interpreter lacks bfloat16.
        sizes = contenders.Sizes(**MODEL, dtype=dtype, device=device)  # type: ignore[arg-type]
        candidates, failures = contenders.all_contenders(sizes, DELTA, **EXPERTS)[operation], {}
        for contender in candidates:
            try:
                contender.check()
                if operation == "attention":
                    backend = contenders.backends_for(device)[contender.name]
                    contenders.check_attention_at(sizes, backend, with_prefixes=True)
            except Exception as cause:  # A missing build, a compiler error and a wrong result are all findings.
                failures[contender.name] = f"{type(cause).__name__}: {first_line(cause)}"
        passed = [contender for contender in candidates if contender.name not in failures]
        return Outcome(contenders.time_contenders(passed, device), failures)


def check_kernels(gpus: Sequence[Node], env: Mapping[str, str], timeout_s: float) -> Iterator[Check]:
    """`gpus` has a node once for each of its free GPUs. A kernel that crashes its process fails only its own check."""
    import ray

    if not gpus:
        yield Check("kernels", "not run, as they need a free GPU", is_skipped=True)
        return
    tester = ray.remote(num_cpus=0, num_gpus=1, runtime_env={"env_vars": dict(env)})(KernelTester)
    actors: list[Any] = []
    try:
        for operation in OPERATIONS:
            actors = actors or [tester.options(scheduling_strategy=pinned_to(node.ray_id)).remote() for node in gpus]
            calls = [actor.test.remote(operation) for actor in actors]
            ready, _ = ray.wait(calls, num_returns=len(calls), timeout=timeout_s)
            late = Outcome(crash=f"no result within {timeout_s:g} s")
            outcomes = [_outcome_of(call) if call in ready else late for call in calls]
            yield check_outcomes(operation, [node.name for node in gpus], outcomes)
            if any(outcome.crash or outcome.failures for outcome in outcomes):
                while actors:  # After a GPU error, every later call in that process would fail too.
                    ray.kill(actors.pop())
    finally:
        for actor in actors:
            ray.kill(actor)


def _outcome_of(call: Any) -> Outcome:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayError as cause:
        return Outcome(crash=ray_fault(cause))


def check_outcomes(operation: str, hosts: Sequence[str], outcomes: Sequence[Outcome]) -> Check:
    """The check of one operation. It shows each contender's time on the slowest GPU."""
    names = [name for name in outcomes[0].seconds if all(name in outcome.seconds for outcome in outcomes)]
    slowest = {name: max(outcome.seconds[name] for outcome in outcomes) for name in names}
    times = ", ".join(f"{name} {_milliseconds(seconds)}" for name, seconds in slowest.items())
    problems = [problem for pair in zip(hosts, outcomes, strict=True) for problem in _failures(operation, *pair)]
    if names:  # The GPUs are compared on the preferred contender.
        problems += _slow_gpus(hosts, [outcome.seconds[names[0]] for outcome in outcomes])
    found = f"{times}, on {counted(len(outcomes), 'GPU')}" if times else "nothing passed on every GPU"
    return Check(operation, found, list(dict.fromkeys(problems)))


def _slow_gpus(hosts: Sequence[str], seconds: Sequence[float]) -> Iterator[Problem]:
    best = min(seconds)
    for host, each in zip(hosts, seconds, strict=True):
        if each > SLOW_GPU * best:
            message = f"A GPU on {host} takes {_milliseconds(each)}, and the fastest {_milliseconds(best)}."
            yield warning(message, fix="see whether it is throttled, or used by another process")


def _failures(operation: str, host: str, outcome: Outcome) -> Iterator[Problem]:
    if outcome.crash:
        fix = f"{REPORT_FIX}, and train with tuned_path.enabled=false; if it is only slow, raise --timeout"
        yield error(f"On {host}, the check of {operation} did not finish: {outcome.crash}", fix=fix)
    for name, cause in outcome.failures.items():
        yield warning(f"On {host}, {name} fails its check, so training avoids it. {cause}", fix=REPORT_FIX)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms" if seconds < math.inf else "could not be timed"
