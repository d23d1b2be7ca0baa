"""What `ab` prints: its plan, and each arm's throughput."""

from typing import Any

from rich.console import Console

from amdllm.core.console import print_lines
from amdllm.tuning.moe.plan import AbPlan


def print_ab_plan(console: Console, plan: AbPlan) -> None:
    ab = plan.config.ab
    lines = {
        "model": f"{plan.model} on {plan.ranks} GPU" + (f": {plan.shape}" if plan.shape else ""),
        "each start": f"{ab.prompts} prompts of {ab.prompt_tokens} tokens, responses of about {ab.answer_tokens}",
        "run folder": plan.config.run.dir,
    }
    print_lines(console, lines, plan.problems)


def print_ab_result(console: Console, arms: dict[str, Any]) -> None:
    def line(arm: dict[str, Any]) -> str:
        rate = f"{arm['tokens_per_s']:,.0f} tokens/s"
        if "ratio" not in arm:
            return rate
        ratio = "{value:.3f}x stock (95%: {low:.3f} to {high:.3f})".format(**arm["ratio"])
        alone = arm.get("ratio_to_untuned")
        files = "; {value:.3f}x untuned ({low:.3f} to {high:.3f})".format(**alone) if alone else ""
        return f"{rate}  {ratio}: {arm['verdict']}{files}"

    print_lines(console, {name: line(arm) for name, arm in arms.items()})
