"""Prove from a log of vLLM or SGLang that a tuned file was loaded.

usage: python -m amdllm.verify LOG... --folder DIR [--json]

  python -m amdllm.verify server.log --folder runs/tune1
  python -m amdllm.verify runs/train1/logs/train.log --folder runs/tune1/configs

DIR is a tuning run or a folder of tuned files. The exit status is 0 only if a
file from it was loaded. Otherwise it is 1, and the cause is printed. For a table
of GEMMs it also counts the shapes that hit, and the status is 1 if none did.
See docs/tuning.md.
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from amdllm.core.cli import DONE, FAILED, Output, entry_point
from amdllm.core.flags import FlagParser
from amdllm.tuned_files.proof import prove, read_logs


def read_flags(argv: Sequence[str]) -> Namespace:
    parser = FlagParser("verify")
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG")
    parser.add_argument("--folder", required=True, type=Path, metavar="DIR")
    return parser.read(argv)


def verify(argv: Sequence[str], output: Output) -> int:
    flags = read_flags(argv)
    proof = prove(read_logs(flags.logs), flags.folder)
    output.console().print(str(proof))
    output.document({"proven": proof.is_proven, **asdict(proof)})
    return DONE if proof.is_proven else FAILED


main = entry_point(verify, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
