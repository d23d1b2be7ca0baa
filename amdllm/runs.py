"""List the runs in a folder, with their status, step and score.

usage: python -m amdllm.runs [FOLDER] [--json]

  python -m amdllm.runs
  python -m amdllm.runs /shared/runs --json

FOLDER is searched two levels down. By default it is ./runs, or else the current folder.
The score is the last validation's, or else the recent mean of the reward or loss. docs/runs.md lists the fields.
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from amdllm.core.cli import DONE, Output, entry_point
from amdllm.core.flags import FlagParser
from amdllm.core.planning.paths import expanded


def read_flags(argv: Sequence[str]) -> Namespace:
    parser = FlagParser("runs")
    parser.add_argument("folder", nargs="?", default="runs" if Path("runs").is_dir() else ".", metavar="FOLDER")
    return parser.read(argv)


def runs(argv: Sequence[str], output: Output) -> int:
    from amdllm.reporting.listing import list_runs, print_runs

    entries = list_runs(expanded(read_flags(argv).folder, "FOLDER"))
    if output.as_json:
        output.rows(entries)
    else:
        print_runs(output.console(), entries)
    return DONE


main = entry_point(runs, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
