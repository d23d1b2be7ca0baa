"""How each run was set up, and how the runs differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from amdllm.config.trees import flatten
from amdllm.runs.report.blocks import Block, Fold, Note, Section, Table, for_each_run, shortened, written
from amdllm.runs.report.record import Record

UNSET = "(not set)"
LONGEST_VALUE = 500


def differences(runs: Sequence[Record]) -> dict[str, dict[str, dict[str, str]]]:
    """By kind of run, key and run. Two kinds have too few keys in common to be compared."""
    configs: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for run in runs:
        if run.config:
            configs[run.kind][run.name] = _apart_from_its_folder(run)
    found = {}
    for kind, by_run in configs.items():
        keys = dict.fromkeys(chain.from_iterable(by_run.values()))
        values = {key: {name: config.get(key, UNSET) for name, config in by_run.items()} for key in keys}
        if len(by_run) > 1:
            found[kind] = {key: row for key, row in values.items() if len(set(row.values())) > 1}
    return found


def compared(runs: Sequence[Record]) -> Section:
    blocks: list[Block] = []
    for kind, differing in differences(runs).items():
        rows = [[key, *(shortened(value, LONGEST_VALUE) for value in row.values())] for key, row in differing.items()]
        if rows:
            blocks.append(Table([f"Key of {kind}", *next(iter(differing.values()))], rows))
        else:
            blocks.append(Note(f"The configs of the {kind} runs are the same, apart from their folders."))
    return Section("Differences", blocks)


def setup(runs: Sequence[Record]) -> Section:
    return Section("Setup", for_each_run([(run, _setup(run)) for run in runs], len(runs) == 1, opened=0))


def hardware(run: Record) -> str:
    """Of a replay, the machine says nothing about the times."""
    if run.is_replay:
        return "a recording"
    with run.reading("environment.json"):
        nodes, platform = run.environment.get("nodes", []), str(run.environment.get("platform", ""))
        gpus = sum(node["gpus"] for node in nodes)
        return (f"{gpus} x {platform}" if gpus else platform) + (f", {len(nodes)} nodes" if len(nodes) > 1 else "")
    return ""


def _apart_from_its_folder(run: Record) -> dict[str, str]:
    folder = str(run.config.get("run.dir") or run.place)
    config = {key: written(value).replace(f"{folder}/", "RUN/") for key, value in run.config.items()}
    name = folder.rpartition("/")[2]
    named_after_it = [key for key, value in config.items() if key.endswith("experiment_name") and value == name]
    return config | dict.fromkeys(["run.dir", *named_after_it], "RUN")


def _setup(run: Record) -> list[Block]:
    def fold(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]], is_open: bool = False) -> None:
        cells = [[shortened(written(cell), LONGEST_VALUE) for cell in row] for row in rows]
        if cells:
            table = Table(columns, cells, is_searchable=len(cells) > 40)
            blocks.append(Fold(f"{title} ({len(cells):,})", [table], is_open))

    blocks: list[Block] = [Table((), [[name, shortened(str(fact))] for name, fact in _facts(run).items() if fact])]
    with run.reading("plan.json"):
        if (workarounds := run.plan.get("workarounds")) == []:
            blocks.append(Note("No workaround applied."))
        rows = [[entry["name"], entry["reason"], entry["source"]] for entry in workarounds or []]
        fold("Workarounds applied", ["Name", "Reason", "Source"], rows, is_open=True)
        derived = run.plan.get("derived", [])
        rows = [[entry["key"], run.censor.data(entry["value"], entry["key"]), entry["reason"]] for entry in derived]
        fold("Derived settings", ["Key", "Value", "Reason"], rows)
    with run.reading("environment.json"):
        fold("The workers' variables", ["Name", "Value"], list(run.environment.get("env", {}).items()))
    fold("Engine", ["Setting", "Value"], list(flatten(run.state.get("engine")).items()))
    fold("Config", ["Key", "Value"], list(run.config.items()))
    return blocks


def _facts(run: Record) -> dict[str, object]:
    facts: dict[str, object] = {"Folder": run.place, "Recipe": run.state.get("name"), "Reward": run.plan.get("reward")}
    facts |= {"Started": run.state.get("created"), "Last heard of": run.state.get("updated")}
    with run.reading("run.json"):
        facts["Tuned files loaded"] = "\n".join((run.state.get("tuned_files") or {}).get("loaded", []))
    with run.reading("environment.json"):
        for worker in run.environment.get("workers", []):
            if path := worker.get("engines", {}).get("policy", {}).get("path"):
                facts["Training path"] = "; ".join(f"{part}: {choice}" for part, choice in path.items())
        versions = (node["versions"].items() for node in run.environment.get("nodes", []))
        stacks = Counter(", ".join(f"{name} {version}" for name, version in pairs) for pairs in versions)
        facts["Software"] = "\n".join(s if len(stacks) == 1 else f"{n} x {s}" for s, n in stacks.items())
    return facts if facts.get("Software") else facts | {"amdllm": run.state.get("amdllm")}
