"""A stand-in for aiter's tuners, with their flags and files. It times nothing: a shape's N says what it does."""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path

from tests.support.gemm_lines import AITER_HEADER, KERNELS, aiter_row, linear

parser = argparse.ArgumentParser()
for flag in ("--input_file", "--tuned_file", "--mp"):
    parser.add_argument(flag, required=True)
if "gradlib" not in sys.argv[0]:
    parser.add_argument("--with-hipblaslt", action="store_true", required=True)
    parser.add_argument("--libtype", required=True)
arguments = parser.parse_args()
(shape,) = csv.DictReader(Path(arguments.input_file).read_text().splitlines())
assert list(shape) == AITER_HEADER.split(",")[2:10] and shape["dtype"] == shape["outdtype"] == "torch.bfloat16"
kernel = KERNELS[int(shape["N"])]
if kernel == "hangs":
    sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(os.environ["AITER_META_DIR"], "hung").write_text(f"{sleeper.pid} {Path.cwd()}")
    sleeper.wait()
if kernel == "faults":
    print("Memory access fault by GPU node-2\nretried num is 31")
    sys.exit(0)
row = aiter_row(linear(shape["M"], shape["N"], shape["K"], bias=shape["bias"]), kernel)
row = row.replace("asm,1,", "flydsl,2," if kernel == "unusable" else "asm,2,")
Path(arguments.tuned_file).write_text(f"{AITER_HEADER}\n{row}\n")
