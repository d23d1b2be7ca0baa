"""`--multirun`, for any command that trains."""

from collections.abc import Sequence
from contextlib import suppress

from amdllm.command import DONE, FAILED, REFUSED, Output
from amdllm.problems import RunFailure, has_error
from amdllm.runs.summary import print_report
from amdllm.runs.sweep import SweepRun
from amdllm.sweeping.planning import SweepPlan, Verb, plan_sweep
from amdllm.sweeping.summary import plan_as_json, print_ranking, print_sweep_plan, result_of
from amdllm.sweeping.turns import Turns


def run_sweep(verb: Verb, words: Sequence[str], output: Output) -> int:
    plan, console = plan_sweep(words, verb), output.console()
    if any(point.job.config.fit.dry_run for point in plan.points):
        return _show(plan, output)
    plan.refuse_if_broken()
    with suppress(RunFailure), SweepRun.open(plan) as run:
        print_sweep_plan(console, plan)
        turns = Turns(plan, run, console)
        try:
            turns.take()
        finally:
            print_ranking(console, run.path, turns.ranking)
        if failed := sum(entry.status != "finished" for entry in turns.ranking.points):
            raise RunFailure(f"{failed} of {len(plan.points)} runs failed.")
    print_report(console, run)
    output.document(result_of(run.state["status"], run.path, turns.ranking) | {"report": run.report.path})
    return FAILED if failed else DONE


def show_sweep_plan(verb: Verb, words: Sequence[str], output: Output) -> int:
    return _show(plan_sweep(words, verb), output)


def _show(plan: SweepPlan, output: Output) -> int:
    if not output.as_json:
        print_sweep_plan(output.console(), plan)
    output.document(plan_as_json(plan))
    return REFUSED if has_error(plan.problems) else DONE
