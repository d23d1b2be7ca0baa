"""The agent loop through which verl plays an environment's episodes."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cache
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from amdllm.core.config.trees import plain
from amdllm.data.records import RewardInput
from amdllm.environments.config import AGENT_NAME, EnvironmentKeys
from amdllm.environments.episode import Episode
from amdllm.environments.transcript import Transcript
from amdllm.rewards.scorer import EPISODE


@register(AGENT_NAME)
class EnvironmentAgent(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        keys = EnvironmentKeys.model_construct(**plain(self.config.environment))
        truth, extra_info = row["reward_model"]["ground_truth"], row.get("extra_info") or {}
        async with _slots(keys.concurrency, self.rollout_config.agent.num_workers):
            episode = Episode(keys)
            try:
                await episode.reset(RewardInput("", row["data_source"], truth, extra_info, row["raw_prompt"]))
                limits = self.rollout_config.response_length, keys.max_turn_tokens
                transcript = Transcript(episode, self.tokenizer, self.apply_chat_template_kwargs, *limits)
                return await self._play(transcript, sampling_params)
            finally:
                await episode.close()

    async def _play(self, transcript: Transcript, sampling_params: dict[str, Any]) -> AgentLoopOutput:
        if (tokens := len(transcript.prompt)) > (limit := self.rollout_config.prompt_length):
            raise ValueError(f"an episode opens with {tokens:,} tokens, and data.max_prompt_length allows {limit:,}")
        request_id = uuid4().hex  # verl sends the turns of one request to the server that has their cache.
        turns, log_probs, generating_s = [], list[float](), 0.0
        while not transcript.is_over:
            began = time.monotonic()
            turn = await self.server_manager.generate(
                request_id=request_id,
                prompt_ids=transcript.prompt + transcript.response,
                sampling_params=sampling_params | {"max_tokens": transcript.turn_tokens},
            )
            generating_s += time.monotonic() - began
            log_probs += [0.0] * (len(transcript.response) - len(log_probs)) + (turn.log_probs or [])
            turns.append(turn)
            await transcript.add_turn(turn.token_ids)
        first, last = turns[0], turns[-1]
        oldest = {name: value for name, value in first.extra_fields.items() if name == "min_global_steps"}
        own = {"turn_scores": [], "tool_rewards": [], EPISODE: transcript.episode.result}
        return AgentLoopOutput(
            prompt_ids=transcript.prompt,
            response_ids=transcript.response,
            response_mask=transcript.mask,
            response_logprobs=log_probs if last.log_probs else None,
            routed_experts=last.routed_experts,
            multi_modal_data={},
            num_turns=2 * len(turns),
            metrics={"generate_sequences": generating_s},
            extra_fields=last.extra_fields | oldest | own,
        )


@cache
def _slots(concurrency: int | None, workers: int) -> AbstractAsyncContextManager[Any]:
    return asyncio.Semaphore(max(concurrency // workers, 1)) if concurrency else nullcontext()
