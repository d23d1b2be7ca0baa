"""Programs a second through `amdllm score --scorer code`, from the start of Python to its end.

    python benchmarks/code_scorer.py [PROGRAMS]

Each program is two lines, and has one test of standard input, or three asserts. Every second one is wrong.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def row(number: int, has_asserts: bool) -> dict:
    body = f"def f(x):\n    return x + {number + number % 2}\n"
    if has_asserts:
        return {"response": f"```python\n{body}```", "tests": [f"assert f({x}) == {x + number}" for x in range(3)]}
    return {
        "response": f"```python\n{body}print(f(int(input())))\n```",
        "tests": [{"input": "0", "output": str(number)}],
    }


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    for name, has_asserts in {"standard input": False, "asserts": True}.items():
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "rows.jsonl")).write_text(
                "\n".join(json.dumps(row(n, has_asserts)) for n in range(count))
            )
            began = time.monotonic()
            printed = subprocess.check_output(
                [sys.executable, "-m", "amdllm.score", path, "--scorer", "code", "--json"]
            )
            seconds = time.monotonic() - began
        if [each["score"] for each in json.loads(printed)] != [1 - n % 2 for n in range(count)]:
            sys.exit("The scores are wrong.")
        print(f"{name}: {count / seconds:.0f} programs a second")
