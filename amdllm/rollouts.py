"""Print the responses that a run trained on, with their prompts, rewards and advantages.

usage: python -m amdllm.rollouts RUN [--step N] [--worst K] [--json]

  python -m amdllm.rollouts runs/my-run --step 20
  python -m amdllm.rollouts runs/my-run --worst 5

  --step N    only this step
  --worst K   only the K responses with the lowest rewards, the lowest first
  --json      print one JSON array, which `amdllm score` can read

A run keeps some whole groups of each step, also while it is running. docs/runs.md has the limits.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence

from amdllm.core.cli import DONE, Output, entry_point, ignoring_broken_pipe
from amdllm.core.flags import COUNT, FlagParser
from amdllm.core.planning.paths import expanded


def read_flags(argv: Sequence[str]) -> Namespace:
    parser = FlagParser("rollouts")
    parser.add_argument("run", metavar="RUN")
    parser.add_typed("--step", COUNT)
    parser.add_typed("--worst", COUNT)
    return parser.read(argv)


def rollouts(argv: Sequence[str], output: Output) -> int:
    from amdllm.reporting.record import RunRecord
    from amdllm.reporting.rollouts import print_rollouts, select_rollouts

    flags = read_flags(argv)
    run = RunRecord(expanded(flags.run, "RUN"), flags.run)
    samples = select_rollouts(run, flags.step, flags.worst)
    if output.as_json:
        output.rows(samples)
    else:
        with ignoring_broken_pipe():
            print_rollouts(output.console(), run, samples)
    for damage in run.damage:
        print(damage, file=sys.stderr)
    return DONE


main = entry_point(rollouts, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
