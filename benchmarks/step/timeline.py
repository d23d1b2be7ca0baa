"""Where a start goes: what a run's processes do, by the titles that Ray and vLLM give them."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

SAMPLE_EVERY_S = 0.5
BUSY_CORES, SHORTEST_S = 0.1, 1.0  # Below these, a process is waiting, and a stretch is not worth a word.
STARTING = "starting"


class Look(NamedTuple):
    at_s: float
    title: str
    cpu_s: float


@dataclass(frozen=True)
class Stretch:
    """Of one process, or of several of one kind that did the same side by side."""

    kind: str
    doing: str
    began_s: float
    ended_s: float
    cpu_s: float
    processes: int = 1


class Timeline:
    """Looks at a process and its descendants from a thread, until `stop`."""

    def __init__(self, pid: int, began: float) -> None:
        self._root, self._began = psutil.Process(pid), began
        self._looks: dict[int, list[Look]] = defaultdict(list)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> list[Stretch]:
        self._stopped.set()
        self._thread.join()
        return side_by_side([stretch for looks in self._looks.values() for stretch in busy_stretches(looks)])

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while not self._stopped.is_set():
                for process in [self._root, *self._root.children(recursive=True)]:
                    with suppress(psutil.Error):
                        if title := _title(process.cmdline()):
                            at_s, cpu_s = time.monotonic() - self._began, sum(process.cpu_times()[:2])
                            self._looks[process.pid].append(Look(round(at_s, 2), title, cpu_s))
                self._stopped.wait(SAMPLE_EVERY_S)


def busy_stretches(looks: list[Look]) -> list[Stretch]:
    """A Ray worker is named only after it has imported its actor's class, so its last name is its kind."""
    kind = _kind_and_call(next((look for look in reversed(looks) if look.title != "ray::IDLE"), looks[-1]).title)[0]

    def doing(pair: tuple[Look, Look]) -> str | None:
        before, after = pair
        if after.cpu_s - before.cpu_s < BUSY_CORES * (after.at_s - before.at_s):
            return None
        name, call = _kind_and_call(after.title)
        return call if name == kind else STARTING

    found = []
    for what, group in groupby(pairwise(looks), doing):
        pairs = list(group)
        first, last = pairs[0][0], pairs[-1][1]
        if what is not None and last.at_s - first.at_s >= SHORTEST_S:
            found.append(Stretch(kind, what, first.at_s, last.at_s, last.cpu_s - first.cpu_s))
    return found


def side_by_side(stretches: list[Stretch]) -> list[Stretch]:
    """In the order of their beginnings, with those that are alike and overlap joined."""
    joined: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.began_s):
        for index, earlier in enumerate(joined):
            if (earlier.kind, earlier.doing) == (stretch.kind, stretch.doing) and stretch.began_s < earlier.ended_s:
                ended_s, cpu_s = max(earlier.ended_s, stretch.ended_s), earlier.cpu_s + stretch.cpu_s
                joined[index] = replace(earlier, ended_s=ended_s, cpu_s=cpu_s, processes=earlier.processes + 1)
                break
        else:
            joined.append(stretch)
    return joined


def _kind_and_call(title: str) -> tuple[str, str]:
    if not title.startswith("ray::"):
        return title, ""
    kind, _, call = title.removeprefix("ray::").partition(".")
    return kind, call


def _title(command: list[str]) -> str:
    """What the process calls itself, or else the module, script or program that it runs."""
    if not command or not (first := command[0].strip()):
        return ""
    if "::" in first:
        return first
    if "-m" in command[:-1]:
        return command[command.index("-m") + 1]
    return Path(next((word for word in command[:3] if word.endswith(".py")), first)).name
