"""The tools of a multi-turn rollout. verl trains on without a word if the model never gets to see them."""

from pathlib import Path

from amdllm.config.shipped import MODES
from amdllm.models.chat import Chat
from amdllm.planning.datasets import Dataset
from amdllm.planning.draft import MODEL, ROLLOUT, Draft
from amdllm.planning.paths import FUNCTION_TOOLS, TOOL_CLASSES
from amdllm.planning.site import Reach
from amdllm.problems import error, warning

AGENT = f"{ROLLOUT}.agent.default_agent_loop"
SHIPPED = {"builtin:calculator": MODES / "calculator.py"}


def plan_tools(
    draft: Draft, chat: Chat | None, datasets: list[Dataset], inputs: Path, reach: Reach
) -> dict[Path, Path]:
    """Returns the files to copy, by their targets. The nodes may have amdllm in another place, but share the run."""
    named = [key for key in (FUNCTION_TOOLS, TOOL_CLASSES) if draft[key]]
    if not named:
        return {}
    if draft[AGENT] == "single_turn_agent" and datasets and not any(map(_may_choose_agents, datasets)):
        message = "Only the tool agent calls tools, and no row names it in `agent_name`."
        draft.reject(message, *named, AGENT, mend={AGENT: "tool_agent"})
    if chat and "tools" not in str(chat.template):
        message = "The model's chat template leaves tools out, so only the prompts themselves can tell it of them."
        fix = f"use a model that was taught to call tools, such as Qwen2.5-Instruct, or {MODEL}.custom_chat_template"
        draft.problems.append(warning(message, *named, "model", fix=fix))
    copies = {}
    for key in named:
        if key == FUNCTION_TOOLS and (source := SHIPPED.get(draft[key])):
            copies[inputs / source.name] = source
            draft.replace(key, str(inputs / source.name), f"A copy of {draft[key]}.")
        elif not Path(str(draft[key])).is_file():
            report = error if reach.must and not reach.on_cluster else warning
            choices = "|".join(["FILE.py", *SHIPPED]) if key == FUNCTION_TOOLS else "FILE.yaml"
            draft.problems.append(report(f"{draft[key]} is no file on this machine.", key, fix=f"{key}={choices}"))
    return copies


def _may_choose_agents(dataset: Dataset) -> bool:
    return not dataset.is_known or any(b"agent_name" in found.schema for found in dataset.surveys.values())
