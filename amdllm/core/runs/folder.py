"""The base class of run folders. Each has a lock, a log, run.json and a report."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from filelock import FileLock, Timeout
from rich.console import Console

from amdllm import __version__
from amdllm.core.console import print_lines
from amdllm.core.files import write_text
from amdllm.core.planning.resources import Resources
from amdllm.core.problems import Refusal, RunFailure, first_line, refusal
from amdllm.core.runs.documents import RUN_FILE, RUN_FORMAT, Document, read_state
from amdllm.core.secrets import Redactor, redact

ANOTHER_FOLDER = "run.dir=ANOTHER_FOLDER"
REFRESH_S = 30.0


@dataclass(frozen=True)
class ReportOutcome:
    path: str | None  # None if no report could be written.
    text: str  # The path, or why there is none, as the command prints it.


NO_REPORT = ReportOutcome(None, "not written")
LeaveReport = Callable[[Path, bool], ReportOutcome]  # Takes the run folder, and whether the run was interrupted.


class RunFolder:
    kind: ClassVar[str]
    own_names: ClassVar[tuple[str, ...]]  # The files and folders that it writes, beside the common ones.
    resumes: ClassVar[bool] = True  # Whether an interrupted run says to add run.dir in order to resume.

    def __init__(self, plan: Any) -> None:
        self.plan = plan
        self.path = Path(plan.config.run.dir)
        self.log = self.path / "logs" / f"{self.kind}.log"
        self.report = NO_REPORT  # Until the run has ended.
        stored = read_state(self.path)
        self.is_new = not stored.exists
        self.state = self._new_state() if self.is_new else self._resumed_state(stored)

    @classmethod
    @contextmanager
    def open(cls, plan: Any, leave_report: LeaveReport = lambda *_: NO_REPORT) -> Iterator[Self]:
        """Lock the folder for the block, and record in run.json and report.html how the block ended."""
        with ExitStack() as stack:
            try:
                Path(plan.config.run.dir).mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(Path(plan.config.run.dir, ".lock"), timeout=0))
                run = cls(plan)
                before = dict(run.state)
                run.state.pop("error", None)
                run.state.pop("error_details", None)
                run.update(status="running", name=plan.name, model=redact(plan.model), amdllm=__version__)
                run.log.parent.mkdir(exist_ok=True)
                run.log.touch()
                run.begin()
            except Timeout:
                raise refusal(f"Another run is using {plan.config.run.dir}.", "run.dir", fix=ANOTHER_FOLDER) from None
            except (OSError, ValueError) as cause:
                message = f"{plan.config.run.dir} cannot be used as a run folder: {first_line(cause)}"
                raise refusal(message, "run.dir", fix=ANOTHER_FOLDER) from None
            try:
                with run._refreshing_report(leave_report):
                    yield run
            except KeyboardInterrupt as interrupt:
                with suppress(OSError):
                    run.update(status="interrupted")
                if cls.resumes:
                    interrupt.add_note(f"add run.dir={run.path} to resume from what it has saved")
                run.report = leave_report(run.path, True)
                interrupt.add_note(f"report: {run.report.text}")
                raise
            except Exception as cause:
                with suppress(OSError):  # The cause may be a full disk.
                    if isinstance(cause, Refusal) and not run.is_new and run.state["step"] == before["step"]:
                        run.write_json(RUN_FILE, before)
                    else:
                        run.update(status="failed", **_error_fields(cause))
                        run.report = leave_report(run.path, False)
                        cause.add_note(f"report: {run.report.text}")
                raise
            run.update(status="finished")
            run.report = leave_report(run.path, False)

    def begin(self) -> None:
        """Write what is known before any work starts."""

    def require_same(self, subject: Mapping[str, Any]) -> None:
        """Refuse to mix the results of two jobs. `subject` holds what a resume must not change."""
        subject = redact(subject)
        stored = self.state.setdefault("subject", subject)
        if changes := [
            f"{key} is {value}, not {stored.get(key)}" for key, value in subject.items() if stored.get(key) != value
        ]:
            message = f"{self.path} holds the results of another job: here {', '.join(changes)}."
            raise refusal(message, "run.dir", fix=ANOTHER_FOLDER)

    def update(self, **changes: Any) -> None:
        self.state |= {**changes, "updated": _now()}
        self.write_json(RUN_FILE, self.state)

    def write_json(self, name: str, content: Any) -> None:
        write_text(self.path / name, json.dumps(content, indent=2) + "\n")

    def write_config(self, config: Any) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(redact(config), sort_keys=False, allow_unicode=True))

    def write_environment(
        self, resources: Resources | None, env: Mapping[str, str], workers: list[dict[str, Any]]
    ) -> None:
        platform = resources.platform if resources else "cpu"
        nodes = [
            {
                "name": node.name,
                "gpus": 0 if platform == "cpu" else gpus,
                "cores": node.cores,
                "versions": node.versions,
            }
            for node, gpus in (zip(resources.nodes, resources.gpus, strict=True) if resources else ())
        ]
        environment = {"platform": platform, "nodes": nodes, "env": env, "workers": workers}
        self.write_json("environment.json", redact(environment))

    @contextmanager
    def _refreshing_report(self, leave_report: LeaveReport) -> Iterator[None]:
        """Rewrite the report whenever the run has moved on, in at most a twentieth of the time."""
        has_ended, at_start = threading.Event(), dict(self.state)

        def refresh() -> None:
            shown, took_s = at_start, 0.0
            while not has_ended.wait(max(REFRESH_S, 20 * took_s)):
                if shown != (shown := dict(self.state)):
                    began = time.monotonic()
                    leave_report(self.path, False)
                    took_s = time.monotonic() - began

        (thread := threading.Thread(target=refresh, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            if not isinstance(sys.exception(), KeyboardInterrupt):
                thread.join()

    def _new_state(self) -> dict[str, Any]:
        if taken := [
            name for name in ("config.yaml", "environment.json", *self.own_names) if (self.path / name).exists()
        ]:
            message = f"{self.path} is not a run folder, and a run would overwrite its {taken[0]}."
            raise refusal(message, "run.dir", fix=ANOTHER_FOLDER)
        return {"format": RUN_FORMAT, "kind": self.kind, "step": 0, "created": _now()}

    def _resumed_state(self, stored: Document) -> dict[str, Any]:
        state = stored.require("run.dir", fix=ANOTHER_FOLDER)
        if state.get("kind") != self.kind:
            message = f"{self.path} belongs to `amdllm {state.get('kind')}`, not to `amdllm {self.kind}`."
            raise refusal(message, "run.dir", fix=ANOTHER_FOLDER)
        return state


def print_report(console: Console, run: RunFolder) -> None:
    print_lines(console, {"report": run.report.text})


def _error_fields(cause: Exception) -> dict[str, str]:
    """The error fields of run.json. Our own errors give their fix after the first line, so that is kept too."""
    details = str(cause).strip().partition("\n")[2] if isinstance(cause, Refusal | RunFailure) else ""
    texts = {"error": first_line(cause) or type(cause).__name__, "error_details": details}
    return {name: Redactor().text(text) for name, text in texts.items() if text}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
