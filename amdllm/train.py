"""Reinforcement learning with verl: PPO, GRPO and its other algorithms.

usage: python -m amdllm.train [+recipe=NAME_OR_FILE] [+mode=NAME] [key=value ...]

  python -m amdllm.train +recipe=grpo_tiny        the demo: runs on a CPU, with no download
  python -m amdllm.train +recipe=grpo_qwen model=~/models/qwen run.dir=/shared/run1
  python -m amdllm.train +recipe=grpo_tiny --multirun actor_rollout_ref.actor.optim.lr=1e-3,3e-3

verl's keys keep their names, but not all act as in verl. Some that verl would ignore or fail on
are refused, and some old names that it no longer reads take effect under their new ones.
amdllm adds these keys and more:
  +mode=NAME                 lora, dapo, gspo, rloo, reinforce_pp, async, router_replay, calculator, distill, sglang
  model=ID_OR_DIR            the model of every role that names none of its own
  platform=auto              or cpu, cuda, mi300x, mi325x, mi350x, mi355x, rocm
  cluster.address=HOST:PORT  a running Ray cluster; without one, Ray starts here
  run.dir=FOLDER             the run folder; the same folder again resumes
  tuning_run=FOLDER          a run of `amdllm tune`, for vLLM to load
  output=json                print the result as one JSON document
  --multirun, -m             a run for each combination of values, ranked by sweep.metric

`python -m amdllm.plan` with the same arguments shows what would be refused or derived.
docs/training.md has the details, and docs/keys.md lists amdllm's keys.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from amdllm.core.cli import DONE, Output, entry_point
from amdllm.core.cluster.nodes import survey
from amdllm.core.config.compose import compose_job
from amdllm.core.config.multirun import is_sweep
from amdllm.core.console import output_to
from amdllm.core.runs.metrics import REWARD
from amdllm.core.runs.progress import show_progress
from amdllm.core.runs.supervisor import supervise
from amdllm.reporting.final_report import leave_report
from amdllm.rl.driver import begin_attempt
from amdllm.rl.experiment import changes_since_last_step
from amdllm.rl.plan import make_plan
from amdllm.rl.run import TrainingRun
from amdllm.rl.summary import print_plan, print_result, result_of
from amdllm.sweeping.plan import Verb
from amdllm.sweeping.run import run_sweep

SWEPT = Verb(
    "amdllm.train", compose_job, partial(make_plan, dry=False), ("val-core/*/mean@*", REWARD), changes_since_last_step
)


def run_training(argv: Sequence[str], output: Output) -> int:
    if is_sweep(argv):
        return run_sweep(SWEPT, argv, output)
    job, console = compose_job(argv), output.console()
    with survey(job.config) as nodes:
        plan = make_plan(job, nodes, dry=False)
    plan.refuse_if_broken()
    with TrainingRun.open(plan, leave_report) as run:
        print_plan(console, plan)
        with output_to(run.log), show_progress(console) as progress, closing(supervise(run, begin_attempt)) as events:
            for event in events:
                progress.show(event)
    print_result(console, run)
    output.document(result_of(run))
    return DONE


main = entry_point(run_training, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
