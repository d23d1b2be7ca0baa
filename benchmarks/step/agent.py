"""verl's single-turn agent, with each sample's length, or all its tokens, taken from its row. Every arm uses it."""

from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


class ScriptedAgent(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        # verl's older trainer numbers a step's samples, and not a group's.
        sample = int(row["session_id"] if "session_id" in row else row["priority"]) % self.rollout_config.n
        script = row["extra_info"]
        sampling_params = sampling_params | {"max_tokens": int(script["lengths"][sample])}
        if "prompt_ids" in script:
            self.replace_prompt([*map(int, script["prompt_ids"])])
            sampling_params["extra_args"] = {"replay": [*map(int, script["response_ids"][sample])]}
        output = await super().run(sampling_params, **row)
        output.extra_fields["sample"] = sample  # verl adds these to the reward's `extra_info`.
        return output

    def replace_prompt(self, ids: list[int]) -> None:
        """Permuted ids are not the tokenization of any text. verl makes an agent for each sample."""

        async def tokenize(*_: Any, **__: Any) -> list[int]:
            return ids

        self.apply_chat_template = self.ct_build_initial_tokens = tokenize
