"""Check this machine, or every node of a Ray cluster, before a job needs them.

usage: python -m amdllm.doctor [--address HOST:PORT] [--run-dir FOLDER] [--nodes N] [--gpus-per-node N] [--json]

  python -m amdllm.doctor
  python -m amdllm.doctor --address head:6379 --run-dir /shared/runs --nodes 2 --gpus-per-node 8

It checks versions and their agreement, GPUs and their masks, amdsmi, the CPUs that verl reserves, shared memory,
the run folder, aiter, FlashInfer, SGLang and stale build locks, and times an all-reduce over the free GPUs.

  --address HOST:PORT  a running cluster; without it RAY_ADDRESS, or else this machine
  --run-dir FOLDER     where runs will go (default: ./runs)
  --nodes N            the size of the job to be placed (default: all GPUs)
  --gpus-per-node N
  --timeout SECONDS    for each import, and for the all-reduce (default: 120)

The exit status is 1 if a check finds an error.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from amdllm.command import DONE, FAILED, FileArguments, Output, run_command
from amdllm.diagnosis.driver import Request, diagnose
from amdllm.problems import has_error, refusal
from amdllm.runs.capture import output_to

STYLES = {"ok": "green", "warning": "yellow", "error": "red"}


def doctor(words: Sequence[str], output: Output) -> int:
    console, checks = output.console(), []
    request = _read_request(words)
    with output_to(Path(os.devnull)):
        for check in diagnose(request):
            checks.append(check)
            console.print(f"{check.status:<8}{check.name:<15}{check.found}", style=STYLES[check.status])
    problems = [problem for check in checks for problem in check.problems]
    for problem in problems:
        console.print(str(problem), style=STYLES[problem.severity])
    output.document({"healthy": not has_error(problems), "checks": [check.as_json() for check in checks]})
    return FAILED if has_error(problems) else DONE


def _read_request(words: Sequence[str]) -> Request:
    parser = FileArguments("doctor")
    parser.add_argument("--address", metavar="HOST:PORT")
    parser.add_argument("--run-dir", type=Path, default=Path("runs"), metavar="FOLDER")
    parser.add_argument("--nodes", type=int, metavar="N")
    parser.add_argument("--gpus-per-node", type=int, metavar="N")
    parser.add_argument("--timeout", type=float, default=120.0, metavar="SECONDS")
    given = parser.parse_args(words)
    for flag, value in (
        ("--nodes", given.nodes),
        ("--gpus-per-node", given.gpus_per_node),
        ("--timeout", given.timeout),
    ):
        if value is not None and not 0 < value < 1e6:
            raise refusal(f"{flag} must be above 0 and below a million, not {value}.", fix=f"{flag} 1 or more")
    return Request(given.address, given.run_dir, given.nodes, given.gpus_per_node, given.timeout)


def main(words: Sequence[str] | None = None) -> int:
    return run_command(doctor, __doc__, words)


if __name__ == "__main__":
    sys.exit(main())
