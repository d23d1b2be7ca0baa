"""Score saved responses, without a model. Each row is printed as a line of JSON, with `score`.

usage: python -m amdllm.score FILE... --scorer NAME [FLAG ...]

  python -m amdllm.score responses.jsonl --scorer math
  python -m amdllm.score solutions.jsonl --scorer code
  python -m amdllm.score responses.csv --scorer reward.py > scored.jsonl

A row has `response`, and whatever the scorer needs, such as `ground_truth`, `tests` or `prompt`.

  --scorer NAME|FILE.py[:FUNCTION]   a built-in scorer, or your own function in verl's or TRL's style
  --pattern REGEX                    for the scorers `pattern` and `format`
  --judge-url URL --judge-model NAME --rubric TEXT|FILE.md   for `judge`
  --sandbox-url URL                  for `code`, a SandboxFusion server in place of bubblewrap
  --trl-format text|messages         the form of `completions`; by default that of the prompts
  --timeout SECONDS                  for scoring one response
  --response-column NAME --answer-column NAME --prompt-column NAME --encoding NAME
  --json                             print one JSON array

The exit status is 1 if a response gets no score. docs/data-and-rewards.md has the details.
"""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from amdllm.core.cli import DONE, FAILED, Output, entry_point
from amdllm.core.flags import FlagParser
from amdllm.core.problems import counted
from amdllm.rewards.flags import add_scorer_flags
from amdllm.rewards.guard import FAILURE


def read_flags(argv: Sequence[str]) -> Namespace:
    parser = FlagParser("score", "amdllm score FILE... --scorer NAME [FLAG ...], as --help lists them")
    parser.add_argument("files", nargs="+", metavar="FILE")
    add_scorer_flags(parser)
    for flag in ("--response-column", "--answer-column", "--prompt-column", "--encoding"):
        parser.add_argument(flag, metavar="NAME")
    return parser.read(argv)


def score(argv: Sequence[str], output: Output) -> int:
    from amdllm.evaluation.saved_responses import score_files

    scores, failures = list[float](), list[str]()

    def tallied(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for row in rows:
            (failures if FAILURE in row else scores).append(row.get(FAILURE, row["score"]))
            yield row

    with closing(score_files(read_flags(argv))) as rows:
        output.rows(tallied(rows))
    print(
        counted(len(scores), "response") + (f", with a mean score of {fmean(scores):.4g}" if scores else ""),
        file=sys.stderr,
    )
    if failures:
        print(f"failed: {len(failures):,} more got no score, such as {failures[0]}", file=sys.stderr)
    return FAILED if failures else DONE


main = entry_point(score, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
