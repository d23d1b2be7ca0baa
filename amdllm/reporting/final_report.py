"""The report that a run writes as it goes and as it ends. A failure to write it never changes the run's outcome."""

import shlex
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from amdllm.core.problems import Refusal, first_line
from amdllm.core.runs.folder import ReportOutcome
from amdllm.reporting.files import REPORT, find_runs, is_replaceable, write_report

TIMEOUT_S, INTERRUPTED_TIMEOUT_S = 60.0, 1.5


def leave_report(folder: Path, is_interrupted: bool = False) -> ReportOutcome:
    """Write report.html into a run folder, or say why that failed."""
    target = folder / REPORT
    page: Future[str] = Future()
    try:
        # A daemon thread can be abandoned on a timeout. It only reads, so it leaves nothing half-written.
        threading.Thread(target=_build, args=(folder, page), daemon=True).start()
        write_report(target, page.result(INTERRUPTED_TIMEOUT_S if is_interrupted else TIMEOUT_S))
        return ReportOutcome(str(target), str(target))
    except (TimeoutError, KeyboardInterrupt):
        why = "it took too long"
    except Exception as cause:
        why = cause.problems[0].message if isinstance(cause, Refusal) else first_line(cause) or type(cause).__name__
    with suppress(OSError):
        if is_replaceable(target):  # An earlier report would be stale.
            target.unlink()
    return ReportOutcome(None, f"not written ({why.rstrip('.')}): try `amdllm report {shlex.quote(str(folder))}`")


def _build(folder: Path, page: Future[str]) -> None:
    try:
        from amdllm.reporting.page import Contents, render

        page.set_result(render(Contents.of(find_runs([folder]))))
    except Exception as cause:
        page.set_exception(cause)
