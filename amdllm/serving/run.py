"""The run folder of `serve`, and what is printed before it starts."""

import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from rich.console import Console

from amdllm.core.console import print_lines
from amdllm.core.runs.folder import RunFolder
from amdllm.core.secrets import redact
from amdllm.serving.plan import ServingPlan
from amdllm.tuned_files.proof import Proof, read_logs

TAIL_BYTES = 200_000
_ERROR = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): \S.*(?:\n.*Value error, .*)?")
# vLLM's Ray executor logs the last of these as it cleans up after another error.
_SECONDARY_ERROR = re.compile(r"initialization failed|root cause|ActorHandleNotFoundError", re.IGNORECASE)


class ServingRun(RunFolder):
    """The run folder of `serve`. After `begin`, write errors are ignored, so that a full disk fails no request."""

    kind = "serve"
    own_names = ()
    resumes = False
    plan: ServingPlan

    def begin(self) -> None:
        self._replicas: list[dict[str, Any]] = []
        own = OmegaConf.masked_copy(self.plan.config, ["model", "platform", "cluster", "run", "tuning_run", "serve"])
        self.write_config(OmegaConf.to_container(own))
        self.write_environment(self.plan.resources, self.plan.env, workers=[])
        self.state.pop("tuned_files", None)
        self.update(url=None, replicas=0, engine=redact(asdict(self.plan.engine)))

    def try_update(self, **changes: Any) -> None:
        with suppress(OSError):
            self.update(**changes)

    def record_replica(self, replica: dict[str, Any]) -> None:
        self._replicas.append(replica)
        with suppress(OSError):
            self.write_environment(self.plan.resources, self.plan.env, self._replicas)

    def replica_log(self, replica: str) -> Path:
        return self.log.with_name(f"replica-{replica}.log")

    def append_output(self, replica: str, data: bytes) -> None:
        with suppress(OSError), self.replica_log(replica).open("ab") as log:
            log.write(data)

    def prove_tuned(self, replica: str) -> Proof | None:
        if not self.plan.delivery or not (self.plan.delivery.source.tables or self.plan.delivery.source.gemms):
            return None
        proof = self.plan.delivery.prove(read_logs(filter(Path.exists, [self.replica_log(replica)])))
        self.try_update(tuned_files=asdict(proof))
        return proof

    def log_tail(self, replica: str) -> str:
        with suppress(OSError), self.replica_log(replica).open("rb") as log:
            log.seek(max(log.seek(0, 2) - TAIL_BYTES, 0))
            return log.read().decode(errors="replace")
        return ""

    def last_error(self, replica: str) -> str:
        """The last root cause in a replica's log. vLLM's final error only refers to one that a worker logged."""
        errors = [error for error in _ERROR.findall(self.log_tail(replica)) if not _SECONDARY_ERROR.search(error)]
        return " ".join(errors[-1].removeprefix("error: ").split()) if errors else "it logged no error."


def print_serving_plan(console: Console, plan: ServingPlan) -> None:
    engine, scaling, resources = plan.engine, plan.scaling, plan.resources
    each = f"{engine.gpus} GPU" if engine.gpus else "the CPU"
    count = f"{scaling.least} to {scaling.most}, aiming at {scaling.target:g} requests each"
    lines = {
        "serve": f"{engine.model}, by {engine.kind}, with up to {scaling.batch} requests in a batch",
        **({"adapters": ", ".join(engine.adapters)} if engine.adapters else {}),
        "on": f"{resources.platform} ({resources.how}); a replica runs on {each}",
        "scaling": f"always {scaling.most}" if scaling.least == scaling.most else count,
        "workarounds": ", ".join(entry.name for entry in plan.workarounds) or "none apply",
        "run folder": plan.config.run.dir,
    }
    print_lines(console, lines, plan.problems)
