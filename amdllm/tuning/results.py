"""What a finished tuning leaves in its run folder."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from amdllm.files import write_text
from amdllm.problems import Refusal
from amdllm.runs.tuning import TuningRun
from amdllm.tuned.folder import CONFIGS, EVIDENCE, EVIDENCE_FORMAT, read_evidence
from amdllm.tuned.tables import for_sglang, table_text
from amdllm.tuning.finals import Choice
from amdllm.tuning.session import Session

SGLANG_NOTICE = """\
These configs were timed on vLLM's fused-MoE kernel, not on SGLang's. Measure before you rely on them.
SGLANG_MOE_CONFIG_DIR set to this folder replaces all of SGLang's own configs.
"""


def write_results(run: TuningRun, session: Session, choices: dict[int, Choice]) -> dict[str, Any]:
    """Returns the evidence for the file."""
    briefing, table = session.pool.briefing, {tokens: choice.config for tokens, choice in choices.items()}
    evidence = _evidence(run, session, choices)
    files = {}
    with suppress(Refusal):  # The journals hold all that a damaged file did.
        files = read_evidence(run.path / EVIDENCE)
    files[briefing.file] = evidence
    run.write_json(EVIDENCE, {"format": EVIDENCE_FORMAT, "files": [files[name] for name in sorted(files)]})
    write_text(run.path / CONFIGS / briefing.file, table_text(table))
    if briefing.sglang_file:
        version = briefing.stack.triton.partition("+")[0].replace(".", "_")
        write_text(
            run.path / "sglang" / CONFIGS / f"triton_{version}" / briefing.sglang_file, table_text(for_sglang(table))
        )
        write_text(run.path / "sglang" / "NOTICE.txt", SGLANG_NOTICE)
    return evidence


def _evidence(run: TuningRun, session: Session, choices: dict[int, Choice]) -> dict[str, Any]:
    briefing, settings = session.pool.briefing, run.plan.config.tune
    stack = briefing.stack
    trials = [trial for history in session.history.values() for trial in history]
    return {
        "file": briefing.file,
        "timed": "in a recording" if run.plan.recording else "on vLLM's kernel",
        "shape": run.plan.shape.as_json(),
        "device": {"name": stack.device_name, "arch": stack.arch, "compute_units": stack.compute_units},
        "versions": {
            "triton": stack.triton,
            "triton_build": stack.triton_build,
            "vllm": stack.vllm,
            "torch": stack.torch,
        },
        "stack": stack.id,
        "routing": settings.routing,
        "search": settings.search,
        "seed": settings.seed,
        "baseline": "vLLM's shipped file" if briefing.baseline_is_shipped else "vLLM's default",
        "trials": len(trials),
        "failures": dict(Counter(trial.failure.kind for trial in trials if trial.failure)),
        "batch_sizes": {
            str(tokens): asdict(choice) | {"floor_us": briefing.floor_us.get(tokens)}
            for tokens, choice in sorted(choices.items())
        },
    }
