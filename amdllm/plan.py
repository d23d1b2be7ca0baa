"""Show what `train` would check and derive, without starting Ray.

usage: python -m amdllm.plan [+recipe=NAME_OR_FILE] [key=value ...]

  python -m amdllm.plan +recipe=grpo_qwen platform=mi300x
  python -m amdllm.plan +recipe=grpo_tiny output=json

It takes the arguments of `train`. A named platform need not be present.
With --multirun, it checks every point of the sweep.
"""

import sys
from collections.abc import Sequence
from functools import partial

from amdllm.cluster.survey import survey
from amdllm.command import DONE, REFUSED, Output, run_command
from amdllm.config.compose import compose_job
from amdllm.config.sweeps import is_sweep
from amdllm.planning.plan import make_plan
from amdllm.runs.summary import print_plan, print_plan_details
from amdllm.sweep import show_sweep_plan
from amdllm.sweeping.planning import Verb

SWEPT = Verb("amdllm.train", compose_job, partial(make_plan, dry=True), metrics=())


def show_plan(words: Sequence[str], output: Output) -> int:
    if is_sweep(words):
        return show_sweep_plan(SWEPT, words, output)
    job, console = compose_job(words), output.console()
    with survey(job.config) as nodes:
        plan = make_plan(job, nodes, dry=True)
    if not output.as_json:
        print_plan_details(console, plan)
        print_plan(console, plan)
    output.document(plan.as_json())
    return REFUSED if plan.is_broken else DONE


def main(words: Sequence[str] | None = None) -> int:
    return run_command(show_plan, __doc__, words)


if __name__ == "__main__":
    sys.exit(main())
