"""The body of the commands `sft`, `dpo` and `reward_model`: plan, train under supervision, and print the result."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from omegaconf import DictConfig
from rich.console import Console

from amdllm.core.cluster.connection import cluster_address
from amdllm.core.cluster.nodes import probe_nodes, survey
from amdllm.core.config.compose import compose_job
from amdllm.core.console import output_to, print_derived, show_bar
from amdllm.core.hardware.node import Node
from amdllm.core.runs.folder import LeaveReport, print_report
from amdllm.core.runs.supervisor import supervise
from amdllm.supervised.driver import begin_attempt
from amdllm.supervised.plan import plan_supervised
from amdllm.supervised.run import SupervisedRun
from amdllm.supervised.summary import (
    SupervisedProgress,
    print_supervised_plan,
    print_supervised_result,
    supervised_result,
)


def run_supervised(
    kind: type[SupervisedRun], argv: Sequence[str], console: Console, leave_report: LeaveReport
) -> dict[str, Any]:
    """Run a supervised job. Returns its JSON result, or the plan if it is a dry run."""
    job = compose_job(argv, needs_verl=False)
    with survey_workers(job.config) as nodes, console.status("reading the model and the data"):
        plan = plan_supervised(kind.kind, job, nodes)
    plan.refuse_if_broken()
    if plan.config.fit.dry_run:
        print_derived(console, plan.as_json()["derived"])
        print_supervised_plan(console, plan)
        return plan.as_json()
    with kind.open(plan, leave_report) as run:
        print_supervised_plan(console, plan)
        if not run.is_done:
            with output_to(run.log), show_bar(console) as bar, closing(supervise(run, begin_attempt)) as events:
                progress = SupervisedProgress(bar)
                for event in events:
                    progress.show(event)
            run.finish()
    result = supervised_result(run)
    print_supervised_result(console, result)
    print_report(console, run)
    return result


@contextmanager
def survey_workers(config: DictConfig) -> Iterator[list[Node]]:
    """Find the nodes that can run workers. On a CPU cluster they need no logical GPU, unlike those of `train`."""
    with survey(config) as nodes:
        has_gpus = config.platform != "cpu" and any(node.installed_gpus for node in nodes)
        yield probe_nodes(needed="CPU") if cluster_address(config) and not has_gpus else nodes
