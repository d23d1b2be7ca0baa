"""Compare the throughput of real vLLM engines with and without tuned files.

usage: python -m amdllm.ab [+recipe=NAME_OR_FILE] tuning_run=FOLDER [key=value ...]

  python -m amdllm.ab +recipe=grpo_qwen3_moe tuning_run=tuned
  python -m amdllm.ab model=Qwen/Qwen3-30B-A3B tune.tp=2 tuning_run=tuned

Give it the model and layout that `tune` had. With files for experts, AITER's MoE is
a third arm on ROCm.

  ab.rounds=4                    engine starts for each arm
  ab.prompts=256 ab.prompt_tokens=256 ab.answer_tokens=256
  +ab.engine.NAME=VALUE          an argument for vLLM's engine
  run.dir=FOLDER                 the same folder again resumes, or adds rounds
"""

import sys
from collections.abc import Sequence

from amdllm.cluster.survey import survey
from amdllm.command import DONE, Output, run_command
from amdllm.config.compose import compose_job
from amdllm.planning.tuning import plan_ab
from amdllm.runs.bar import show_bar
from amdllm.runs.capture import output_to
from amdllm.runs.summary import print_report
from amdllm.runs.tuning import AbRun, print_ab_plan, print_ab_result
from amdllm.tuning.ab.driver import compare


def run_ab(words: Sequence[str], output: Output) -> int:
    job, console = compose_job(words, needs_verl=False), output.console()
    with survey(job.config) as nodes:
        plan, delivery = plan_ab(job, nodes)
        plan.refuse_if_broken()
        with AbRun.open(plan) as run:
            print_ab_plan(console, plan)
            with output_to(run.log), show_bar(console) as bar:
                arms = compare(plan, delivery, run, bar)
            run.write_json("result.json", arms)
    print_ab_result(console, arms)
    print_report(console, run)
    output.document({"status": "finished", "run_dir": str(run.path), "report": run.report.path, "arms": arms})
    return DONE


def main(words: Sequence[str] | None = None) -> int:
    return run_command(run_ab, __doc__, words)


if __name__ == "__main__":
    sys.exit(main())
