"""Terminal output: labelled lines, a progress bar, and the redirection of libraries' output to a log."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from amdllm.core.problems import Problem


class ProgressBar:
    """A progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self, console: Console, live: progress.Progress) -> None:
        self.console, self._live = console, live
        self._task = live.add_task("starting Ray", total=None, figures="")

    def move(self, done: float, total: float) -> None:
        self._live.update(self._task, completed=done, total=total)

    def say(self, description: str, figures: str = "", print_as_line: bool = True) -> None:
        """Set the bar's text. Without a terminal, print it as a line if `print_as_line`."""
        self._live.update(self._task, description=description, figures=figures)
        if print_as_line and not self.console.is_terminal:
            self.console.print(f"{description}  {figures}".rstrip())

    def notice(self, text: str) -> None:
        self.console.print(f"notice: {text}", style="yellow")


@contextmanager
def show_bar(console: Console) -> Iterator[ProgressBar]:
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[figures]}", markup=False),
    )
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    live = progress.Progress(*columns, console=console, refresh_per_second=4, **options)
    with live if console.is_terminal else nullcontext():
        yield ProgressBar(console, live)


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Append stdout and stderr to a log. The descriptors are redirected, to catch C libraries and children too."""
    streams = {1: sys.stdout, 2: sys.stderr}
    originals = {descriptor: os.dup(descriptor) for descriptor in streams}
    with log.open("a") as file:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            for descriptor, stream in streams.items():
                stream.flush()
                os.dup2(originals[descriptor], descriptor)
                os.close(originals[descriptor])


def print_lines(console: Console, lines: Mapping[str, str], problems: Sequence[Problem] = ()) -> None:
    for label, text in lines.items():
        console.print(f"{label:<11} {text}")
    for problem in problems:
        console.print(str(problem), style="red" if problem.severity == "error" else "yellow")


def print_derived(console: Console, settings: Sequence[Mapping[str, Any]]) -> None:
    console.print("Derived settings", style="bold")
    for derived in settings:
        value = derived["value"] if isinstance(derived["value"], str) else json.dumps(derived["value"])
        console.print(f"  {derived['key']}={value}  # {derived['reason']}")
