"""A live bar on a terminal, and a line for each update anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import progress
from rich.console import Console


class Bar:
    def __init__(self, console: Console, live: progress.Progress) -> None:
        self.console, self._live = console, live
        self._task = live.add_task("starting Ray", total=None, figures="")

    def move(self, done: float, total: float) -> None:
        self._live.update(self._task, completed=done, total=total)

    def say(self, description: str, figures: str = "", worth_a_line: bool = True) -> None:
        self._live.update(self._task, description=description, figures=figures)
        if worth_a_line and not self.console.is_terminal:
            self.console.print(f"{description}  {figures}".rstrip())

    def notice(self, text: str) -> None:
        self.console.print(f"notice: {text}", style="yellow")


@contextmanager
def show_bar(console: Console) -> Iterator[Bar]:
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[figures]}", markup=False),
    )
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    live = progress.Progress(*columns, console=console, refresh_per_second=4, **options)
    with live if console.is_terminal else nullcontext():
        yield Bar(console, live)
