"""Write a training run's model as a Hugging Face folder, with the files that deploy it.

usage: python -m amdllm.export RUN [FLAG ...]

  python -m amdllm.export runs/my-run
  python -m amdllm.export runs/my-run --step 40 --out /models/tutor --url http://gpu-1:8000

  --out DIR      RUN/export by default
  --force        replace the files of an earlier export
  --step N       a checkpoint; by default the finished model, or else the newest complete checkpoint
  --dtype TYPE   bfloat16, float16 or float32; by default that of the rollout, or of SFT
  --name NAME    the model name in clients' requests; by default the run folder's name
  --tp N         the GPUs over which Triton Inference Server splits the model
  --url URL      where ROCm-RAG finds `amdllm serve`; http://127.0.0.1:8000 by default
  --adapter      write only a LoRA run's adapter, for peft or vLLM
  --push REPO    also upload the model or adapter to OWNER/NAME on the Hugging Face Hub
  --public       allow that repository to be public; a new one is otherwise private
  --json         print one JSON document

RUN is a run folder of `train`, `sft` or `dpo`. docs/serving.md describes the files.
"""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from amdllm.core.cli import DONE, Output, entry_point
from amdllm.core.console import print_lines
from amdllm.core.flags import COUNT, FlagParser
from amdllm.core.planning.paths import expanded
from amdllm.exporting.hub import create_repository, upload
from amdllm.exporting.plan import DTYPES, TrainedRun, choose_source
from amdllm.exporting.run import Address, ExportOptions, safe_name, write_export


def read_flags(argv: Sequence[str]) -> Namespace:
    parser = FlagParser("export")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", metavar="DIR")
    for switch in ("--force", "--adapter", "--public"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--push", metavar="REPO")
    parser.add_argument("--step", type=int, metavar="N")
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--name")
    parser.add_typed("--tp", COUNT, default=1)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    return parser.read(argv)


def export(argv: Sequence[str], output: Output) -> int:
    flags = read_flags(argv)
    run = TrainedRun.read(expanded(flags.run, "RUN").resolve())
    out = expanded(flags.out, "--out").resolve() if flags.out else run.path / "export"
    name, dtype = flags.name or safe_name(run.path.name), flags.dtype or run.dtype
    order = ExportOptions(out, name, dtype, flags.tp, Address.of(flags.url), flags.force, flags.adapter)
    source = choose_source(run, flags.step, dtype, flags.adapter)
    order.check()
    repository = create_repository(flags.push, flags.public) if flags.push else None
    written, weights = write_export(run, source, order), "adapter" if flags.adapter else "model"
    lines = {"from": f"{source.folder}, step {source.step}", weights: f"{written[weights]}, in {dtype}"}
    if not flags.adapter:
        serve = shlex.join(["amdllm", "serve", f"model={written['model']}", f"serve.name={name}"])
        lines |= {"Triton": written["triton"], "ROCm-RAG": written["rag"], "to serve": serve}
    if repository:
        lines["pushed"] = written["pushed"] = upload(out / weights, repository, source.step)
    print_lines(output.console(), lines, source.warnings)
    output.document(written | {"problems": [asdict(problem) for problem in source.warnings]})
    return DONE


main = entry_point(export, __doc__)

if __name__ == "__main__":
    raise SystemExit(main())
