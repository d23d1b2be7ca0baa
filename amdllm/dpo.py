"""Direct preference optimisation on pairs, on Ray Train.

usage: python -m amdllm.dpo [+recipe=NAME_OR_FILE] [key=value ...]

  python -m amdllm.dpo +recipe=dpo_tiny run.dir=dpo           runs on a CPU, with no download
  python -m amdllm.dpo model=runs/sft data.train_files=pairs.jsonl fit.beta=0.05

A row has `chosen` and `rejected`, as for `amdllm reward_model`. The starting model is the reference.
The run ends with the share of held-out pairs in which the chosen response has gained more likelihood.

It takes the keys of `amdllm sft --help`, and:
  prepare.chosen_column=NAME, prepare.rejected_column=NAME   for columns that do not have the usual names
  fit.beta=0.1                                               how strongly the policy is held to the reference

docs/training.md has the details, and docs/keys.md lists every key.
"""

from collections.abc import Sequence
from functools import partial

from amdllm.core.cli import DONE, Output, entry_point
from amdllm.core.config.compose import compose_job
from amdllm.core.config.multirun import is_sweep
from amdllm.reporting.final_report import leave_report
from amdllm.supervised.command import run_supervised, survey_workers
from amdllm.supervised.plan import plan_supervised
from amdllm.supervised.run import DpoRun, changes_since_last_step
from amdllm.sweeping.plan import Verb
from amdllm.sweeping.run import run_sweep

SWEPT = Verb(
    "amdllm.dpo",
    partial(compose_job, needs_verl=False),
    partial(plan_supervised, "dpo"),
    ("val/accuracy", "train/accuracy"),
    changes_since_last_step,
    survey_workers,
)


def run_dpo(argv: Sequence[str], output: Output) -> int:
    if is_sweep(argv):
        return run_sweep(SWEPT, argv, output)
    output.document(run_supervised(DpoRun, argv, output.console(), leave_report))
    return DONE


main = entry_point(run_dpo, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
