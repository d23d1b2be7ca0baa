"""verl's reward worker, which asks either the reward model or a function. These give the one's score to the other."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from omegaconf import DictConfig
from verl import DataProto
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

from amdllm.generation.classifier import Classifier
from amdllm.problems import first_line
from amdllm.rewards.guard import Guard
from amdllm.rewards.scorer import MODEL_SCORE
from amdllm.training.judging.internals import ReadingChats

RESULT = "result"


class Worker(ReadingChats, RewardLoopWorker):
    def __init__(self, config: DictConfig, reward_router_address: str | None = None) -> None:
        super().__init__(config, reward_router_address)
        guard = Guard.from_verl(config.reward.custom_reward_function)
        self.asks_model = bool(guard and guard.scorer.asks_model)
        self.most_tokens = config.reward.reward_model.rollout.max_model_len

    async def compute_score(self, data: DataProto) -> dict[str, Any]:
        if self.asks_model:
            data = data[-1:]
            (extra_info,) = data.non_tensor_batch.get("extra_info", [{}])
            data.non_tensor_batch["extra_info"] = np.array([extra_info | {MODEL_SCORE: await self._ask_model(data)}])
        return {"reward_extra_info": {}} | await super().compute_score(data)

    async def compute_score_batch(self, data: DataProto) -> list[dict[str, Any]]:
        """verl expects every result of a batch to have the keys of the first, so each travels under one key."""
        results = await super().compute_score_batch(data)
        return [result | {"reward_extra_info": {RESULT: result["reward_extra_info"]}} for result in results]

    def check_text(self, text: str) -> None:
        """verl's router reports the server's refusal as a passing fault, and the request is tried for six minutes."""
        may_be_long = self.most_tokens and len(text.encode()) >= self.most_tokens - 2
        if may_be_long and len(self.reward_model_tokenizer(text).input_ids) > self.most_tokens:
            raise ValueError(f"the chat is longer than its context of {self.most_tokens} tokens")

    async def _ask_model(self, data: DataProto) -> float | str:
        try:
            return (await self.compute_score_disrm(data))["reward_score"]
        except Exception as cause:  # The scorer raises it again, where failures are counted.
            return first_line(cause)


class CpuWorker(Worker):
    """Holds the model itself, as verl can serve one only with vLLM or SGLang."""

    def __init__(self, config: DictConfig, reward_router_address: str | None = None) -> None:
        super().__init__(config, reward_router_address)
        judge = config.reward.reward_model
        self.classifier, self.thread = Classifier(judge.model_path, judge.rollout.dtype), ThreadPoolExecutor(1)

    async def compute_score_disrm(self, data: DataProto) -> dict[str, Any]:
        tokens = self.reward_model_tokenizer(await self.text_of(data)).input_ids
        return {"reward_score": await asyncio.wrap_future(self.thread.submit(self.classifier.score, tokens))}
