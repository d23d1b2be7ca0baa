"""Compare the throughput of real vLLM engines with and without tuned files.

usage: python -m amdllm.ab [+recipe=NAME_OR_FILE] tuning_run=FOLDER [key=value ...]

  python -m amdllm.ab +recipe=grpo_qwen3_moe tuning_run=tuned
  python -m amdllm.ab model=Qwen/Qwen3-30B-A3B tune.tp=2 tuning_run=tuned

Give it the model and layout that `tune` had. Stock is your own environment. If the
files need other kernels than it runs, an untuned arm runs those without the files.

  ab.rounds=4                    engine starts for each arm
  ab.prompts=256 ab.prompt_tokens=256 ab.answer_tokens=256   the workload of each start
  +ab.engine.NAME=VALUE          an argument for vLLM's engine
  run.dir=FOLDER                 the same folder again resumes, or adds rounds

docs/tuning.md explains the result, and docs/keys.md lists every key.
"""

from collections.abc import Sequence

from amdllm.core.cli import DONE, Output, entry_point
from amdllm.core.cluster.nodes import survey
from amdllm.core.config.compose import compose_job
from amdllm.core.console import output_to, show_bar
from amdllm.core.runs.folder import print_report
from amdllm.reporting.final_report import leave_report
from amdllm.tuning.ab.driver import compare
from amdllm.tuning.ab.summary import print_ab_plan, print_ab_result
from amdllm.tuning.moe.plan import plan_ab
from amdllm.tuning.run import AbRun


def run_ab(argv: Sequence[str], output: Output) -> int:
    job, console = compose_job(argv, needs_verl=False), output.console()
    with survey(job.config) as nodes:
        plan, delivery = plan_ab(job, nodes)
        plan.refuse_if_broken()
        with AbRun.open(plan, leave_report) as run:
            print_ab_plan(console, plan)
            with output_to(run.log), show_bar(console) as bar:
                arms = compare(plan, delivery, run, bar)
            run.write_json("result.json", arms)
    print_ab_result(console, arms)
    print_report(console, run)
    output.document({"status": "finished", "run_dir": str(run.path), "report": run.report.path, "arms": arms})
    return DONE


main = entry_point(run_ab, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
