"""The text that `evaluate` prints: its plan, and a table for each model."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from amdllm.core.console import print_lines
from amdllm.evaluation.plan import EvaluationPlan

MAX_SOURCES, MAX_PARTS = 12, 6


def print_evaluation_plan(console: Console, plan: EvaluationPlan) -> None:
    data, sampling, scoring = plan.data, plan.sampling, plan.scoring
    some = f"{len(plan.examples):,} of " if len(plan.examples) < len(data.examples) else ""
    repeats = [f"{data.rows:,} rows, with repeats"] if data.rows > len(data.examples) else []
    limits = [f"top-p {sampling.top_p:g}"] * (sampling.top_p < 1) + [f"top-k {sampling.top_k}"] * (sampling.top_k > 0)
    decoding = ", ".join([f"at temperature {sampling.temperature:g}", *limits, f"seed {sampling.seed}"])
    key = f"'{scoring.key}'" if scoring.key else "'acc', or without one its score,"
    examples = f"{some}{len(data.examples):,} examples from {', '.join(data.names)}"
    lines = {
        "data": "; ".join([examples, *repeats, *data.notes]),
        "responses": f"{sampling.samples} for each example, of up to {sampling.max_tokens:,} tokens, "
        + (decoding if sampling.temperature else "greedy"),
        **(
            {"episodes": f"of {plan.environment.kwargs.get('path') or plan.environment.path}"}
            if plan.environment
            else {}
        ),
        "scorer": scoring.description,
        "correct": f"if the scorer's {key} is {scoring.threshold:g} or more",
        "on": plan.machine.description,
        **({"workarounds": ", ".join(plan.machine.workarounds)} if plan.machine.workarounds else {}),
    }
    print_lines(console, lines, plan.problems)


def print_evaluation(console: Console, plan: EvaluationPlan, result: Mapping[str, Any]) -> None:
    models = {model["name"]: model for model in result["models"]}
    for name, base in plan.pairs:
        console.print()
        print_lines(console, {"model": name} | ({"base": base} if base else {}))
        console.print(_table(models[name], models[base] if base else None), soft_wrap=False)
    level, count = plan.confidence * 100, len(plan.examples)
    console.print(f"\nPercent, with {level:g}% intervals over {count:,} examples.", end="")
    console.print(" A difference is paired by example; * marks one that excludes 0." * any(dict(plan.pairs).values()))


def _table(model: Mapping[str, Any], base: Mapping[str, Any] | None) -> Table:
    headings, both = ("model", "base", "difference") if base else ("model",), (model, base) if base else (model,)
    table = Table(Column(overflow="fold"), *(Column(name, no_wrap=True) for name in headings), box=None, pad_edge=False)

    def add_rates(label: str, figures: list[Mapping[str, Any]], k: str) -> None:
        gain = [_gain(figures[0]["difference"]["pass_at_k"][k])] if base else []
        table.add_row(label, *(_rate(one["pass_at_k"][k]) for one in figures), *gain)

    for k in model["pass_at_k"]:
        add_rates("accuracy" if k == "1" else f"pass@{k}", list(both), k)
        for source in model["by_source"] if k == "1" and 1 < len(model["by_source"]) <= MAX_SOURCES else ():
            add_rates(f"  {_printable(source)}", [one["by_source"][source] for one in both], k)
    for part in [part for part in model["means"] if part != "acc"][:MAX_PARTS]:
        means = [one["means"].get(part) for one in both]
        table.add_row(f"mean {_printable(part)}", *("" if mean is None else f"{mean:.3f}" for mean in means))
    table.add_row("mean tokens", *(f"{one['tokens']:.1f}" for one in both))
    return table


def _rate(estimate: Mapping[str, float]) -> str:
    return "{:5.1f} [{:.1f}, {:.1f}]".format(*(100 * number for number in estimate.values()))


def _gain(estimate: Mapping[str, float]) -> str:
    mark = "" if estimate["low"] <= 0 <= estimate["high"] else " *"
    return "{:+5.1f} [{:+.1f}, {:+.1f}]".format(*(100 * number for number in estimate.values())) + mark


def _printable(text: str) -> str:
    """Blank out control characters, so that escape codes in the data do not reach the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
