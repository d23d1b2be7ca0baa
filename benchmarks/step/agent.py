"""verl's single-turn agent, with each sample's length taken from its row. Every arm uses it."""

from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


class ScriptedAgent(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        sample = int(row["session_id"])
        length = int(row["extra_info"]["lengths"][sample])
        output = await super().run(sampling_params | {"max_tokens": length}, **row)
        output.extra_fields["sample"] = sample  # verl adds these to the reward's `extra_info`.
        return output
