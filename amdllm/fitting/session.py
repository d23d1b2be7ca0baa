"""What the commands `sft` and `reward_model` do alike."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from omegaconf import DictConfig
from rich.console import Console

from amdllm.cluster.connection import cluster_address
from amdllm.cluster.survey import probe_nodes, survey
from amdllm.config.compose import compose_job
from amdllm.fitting.driver import begin_attempt
from amdllm.hardware.node import Node
from amdllm.planning.fitting.plan import plan_fitting
from amdllm.runs.bar import show_bar
from amdllm.runs.capture import output_to
from amdllm.runs.fitting import FittingRun
from amdllm.runs.fitting_summary import FittingProgress, fitting_result, print_fitting_plan, print_fitting_result
from amdllm.runs.summary import print_derived, print_report
from amdllm.runs.supervisor import supervise


@contextmanager
def survey_workers(config: DictConfig) -> Iterator[list[Node]]:
    """On a CPU, a worker needs none of the logical GPUs by which `train` knows its nodes."""
    with survey(config) as nodes:
        has_gpus = config.platform != "cpu" and any(node.installed_gpus for node in nodes)
        yield probe_nodes(needed="CPU") if cluster_address(config) and not has_gpus else nodes


def fit(kind: type[FittingRun], words: Sequence[str], console: Console) -> dict[str, Any]:
    """Returns the result, or the plan of a dry run."""
    job = compose_job(words, needs_verl=False)
    with survey_workers(job.config) as nodes, console.status("reading the model and the data"):
        plan = plan_fitting(kind.kind, job, nodes)
    plan.refuse_if_broken()
    if plan.config.fit.dry_run:
        print_derived(console, plan.as_json()["derived"])
        print_fitting_plan(console, plan)
        return plan.as_json()
    with kind.open(plan) as run:
        print_fitting_plan(console, plan)
        if not run.is_done:
            with output_to(run.log), show_bar(console) as bar, closing(supervise(run, begin_attempt)) as events:
                progress = FittingProgress(bar)
                for event in events:
                    progress.show(event)
            run.finish()
    result = fitting_result(run)
    print_fitting_result(console, result)
    print_report(console, run)
    return result
