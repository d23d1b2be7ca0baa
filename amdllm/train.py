"""Train with PPO, GRPO or any other algorithm of verl's.

usage: python -m amdllm.train [+recipe=NAME_OR_FILE] [+mode=NAME] [key=value ...]

  python -m amdllm.train +recipe=grpo_tiny        the demo: a CPU, no download
  python -m amdllm.train +recipe=grpo_qwen model=~/models/qwen run.dir=/shared/run1
  python -m amdllm.train +recipe=grpo_tiny --multirun actor_rollout_ref.actor.optim.lr=1e-3,3e-3

Every key of verl's works as it does in verl. Beside them:
  +mode=NAME                 lora, dapo, gspo, rloo, reinforce_pp, async, calculator, sglang
  model=ID_OR_DIR            the model of every role that names none of its own
  platform=auto              or cpu, cuda, mi300x, mi325x, mi350x, mi355x, rocm
  cluster.address=HOST:PORT  a running Ray cluster; without one, Ray starts here
  run.dir=FOLDER             the run folder; the same folder again resumes
  tuning_run=FOLDER          a run of `amdllm tune`, for vLLM to load
  output=json                print the result as one JSON document
  --multirun, -m             a run for each combination of values, ranked by sweep.metric

`python -m amdllm.plan` with the same arguments shows all that would be derived.
"""

import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from amdllm.cluster.survey import survey
from amdllm.command import DONE, Output, run_command
from amdllm.config.compose import compose_job
from amdllm.config.sweeps import is_sweep
from amdllm.planning.plan import make_plan
from amdllm.runs.capture import output_to
from amdllm.runs.metrics import REWARD
from amdllm.runs.progress import show_progress
from amdllm.runs.summary import print_plan, print_result, result_of
from amdllm.runs.supervisor import supervise
from amdllm.runs.training import TrainingRun
from amdllm.sweep import run_sweep
from amdllm.sweeping.planning import Verb
from amdllm.training.driver import begin_attempt

SWEPT = Verb("amdllm.train", compose_job, partial(make_plan, dry=False), metrics=("val-core/*/mean@*", REWARD))


def run_training(words: Sequence[str], output: Output) -> int:
    if is_sweep(words):
        return run_sweep(SWEPT, words, output)
    job, console = compose_job(words), output.console()
    with survey(job.config) as nodes:
        plan = make_plan(job, nodes, dry=False)
    plan.refuse_if_broken()
    with TrainingRun.open(plan) as run:
        print_plan(console, plan)
        with output_to(run.log), show_progress(console) as progress, closing(supervise(run, begin_attempt)) as events:
            for event in events:
                progress.show(event)
    print_result(console, run)
    output.document(result_of(run))
    return DONE


def main(words: Sequence[str] | None = None) -> int:
    return run_command(run_training, __doc__, words)


if __name__ == "__main__":
    sys.exit(main())
