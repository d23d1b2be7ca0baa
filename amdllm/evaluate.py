"""Accuracy and pass@k with confidence intervals, for a run beside its base model.

usage: python -m amdllm.evaluate RUN_OR_MODEL... [FLAG ...]

  python -m amdllm.evaluate runs/demo
  python -m amdllm.evaluate runs/grpo --data aime.jsonl --scorer math --samples 32 --k 1,8 --out scored.jsonl
  python -m amdllm.evaluate Qwen/Qwen3-8B Qwen/Qwen3-32B --data builtin:gsm8k-test --temperature 0 --tp 2

A run folder supplies the defaults: its validation data, scorer, chat template, lengths and base model.
A sweep's folder stands for its finished runs.

  --base RUN_OR_MODEL, --no-base     compare every model with this one, or with none
  --data SOURCE                      as for `prepare`, with flags such as --prompt-column; repeatable
  --limit N|all                      a fixed random subset of the examples
  --scorer NAME|FILE.py[:FUNCTION]   as for `score`, with --pattern, --trl-format, --sandbox-url,
                                     --judge-url, --judge-model and --rubric
  --environment FILE.py[:CLASS]      play its episodes; by default a run's environment or tools
  --correct KEY --threshold X        a response is correct if KEY in the scorer's result is X or more;
                                     by default `acc`, or without one `score`, and 1
  --timeout SECONDS                  for scoring one response
  --samples N --k K,K                responses to each example, 8 by default; the k of pass@k
  --temperature X --top-p X --top-k N --seed N --max-tokens N --max-prompt-tokens N
  --confidence X                     of the intervals, 0.95 by default
  --tp N --engine NAME=VALUE         the GPUs of one copy of the model; an argument for vLLM's LLM
  --cpu                              generate with transformers on the CPU, even beside GPUs
  --trust-remote-code                run the code that comes with a model
  --out FILE.jsonl                   write every response with its score
  --json                             print one JSON document

The exit status is 1 if too many responses get no score. docs/runs.md explains the figures.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from amdllm.core.cli import DONE, FAILED, Output, entry_point
from amdllm.core.console import print_lines, show_bar
from amdllm.core.hardware.node import probe
from amdllm.core.problems import has_error
from amdllm.evaluation.config import read_flags
from amdllm.evaluation.plan import plan_evaluation
from amdllm.evaluation.results import check_responses, evaluation_result
from amdllm.evaluation.run import run_evaluation, temporary_log
from amdllm.evaluation.summary import print_evaluation, print_evaluation_plan


def evaluate(argv: Sequence[str], output: Output) -> int:
    flags, console = read_flags(argv), output.console()
    with tempfile.TemporaryDirectory(prefix="amdllm-") as scratch, temporary_log():
        plan = plan_evaluation(flags, probe(), Path(scratch))
        print_evaluation_plan(console, plan)
        with show_bar(console) as bar:
            responses = run_evaluation(plan, flags.out, bar)
    problems = list(check_responses(plan, responses, has_threshold=flags.threshold is not None))
    result = evaluation_result(plan, responses, problems)
    print_evaluation(console, plan, result)
    print_lines(console, {"responses": str(flags.out)} if flags.out else {}, problems)
    output.document(result)
    return FAILED if has_error(problems) else DONE


main = entry_point(evaluate, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
