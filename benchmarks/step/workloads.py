"""The workloads. A prompt's text, and each of its samples' length and reward, follow from its index alone."""

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from amdllm.data.gsm8k import instructed

MINI_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int  # In a step.
    samples: int
    prompt_tokens: int | None  # None leaves each question as it is.
    prompt_limit: int
    has_kl_loss: bool
    has_ties: bool  # Whether every second group has equal rewards. No other group has.
    response_tokens: int = 256
    response_limit: int = 1024
    length_sigma: float = 0.5  # Of a log-normal. At 0.5, nine responses in ten lie between 0.4 and 2 times the mean.
    architecture: str = "qwen-1.5b"

    @property
    def mini_batch_samples(self) -> int:
        return self.prompts // MINI_BATCHES * self.samples

    def lengths(self, index: int) -> list[int]:
        random, centre = self._random("lengths", index), math.log(self.response_tokens) - self.length_sigma**2 / 2
        drawn = (random.lognormvariate(centre, self.length_sigma) for _ in range(self.samples))
        return [min(math.ceil(length), self.response_limit) for length in drawn]

    def rewards(self, index: int) -> list[int]:
        random = self._random("rewards", index)
        if self.has_ties and index % 2:
            return [random.randrange(2)] * self.samples
        right = random.sample(range(self.samples), random.randrange(1, self.samples))
        return [int(sample in right) for sample in range(self.samples)]

    def prompt(self, index: int, questions: list[str], tokenizer: Any) -> str:
        """A long one is questions in an order of its own, so that two prompts share no prefix."""
        if self.prompt_tokens is None:
            return instructed(questions[index % len(questions)])
        random, ids = self._random("prompt", index), []
        empty = tokenizer.apply_chat_template([_asking("")], add_generation_prompt=True, tokenize=False)
        wanted = round(self.prompt_tokens * random.uniform(0.95, 1.05)) - len(tokenizer.encode(empty))
        while len(ids) < wanted:
            ids += tokenizer.encode(f"{random.choice(questions)}\n", add_special_tokens=False)
        return tokenizer.decode(ids[:wanted])

    def row(self, index: int, questions: list[str], tokenizer: Any) -> dict:
        return {
            "data_source": "scripted",
            "prompt": [_asking(self.prompt(index, questions, tokenizer))],
            "reward_model": {"style": "rule", "ground_truth": "".join(map(str, self.rewards(index)))},
            "extra_info": {"index": index, "lengths": self.lengths(index)},
        }

    def _random(self, purpose: str, index: int) -> Random:
        return Random(f"{self.name} {purpose} {index}")


def _asking(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


# A's 128 prompts are one GPU's share of AMD's published batch.
WORKLOADS = {
    "a": Workload("a", prompts=128, samples=5, prompt_tokens=None, prompt_limit=512, has_kl_loss=True, has_ties=False),
    "b": Workload("b", prompts=64, samples=8, prompt_tokens=1024, prompt_limit=1152, has_kl_loss=False, has_ties=True),
}
WORKLOADS["moe"] = replace(WORKLOADS["a"], architecture="qwen3-30b")
WORKLOADS["hybrid"] = replace(WORKLOADS["a"], architecture="qwen3.5-2b")
# Random weights sample random tokens, so drafts cannot help here. The name seeds the lengths of the recorded runs.
WORKLOADS["long_random"] = Workload(
    "long", prompts=16, samples=8, prompt_tokens=None, prompt_limit=512, has_kl_loss=False, has_ties=False,
    response_tokens=2500, response_limit=8192, length_sigma=0.8,
)  # fmt: skip
WORKLOADS["longest"] = replace(
    WORKLOADS["long_random"], name="longest", prompts=4, samples=2, response_tokens=32000, response_limit=32000,
    length_sigma=0,
)  # fmt: skip
TINY = {"prompts": 8, "prompt_limit": 64, "response_tokens": 8, "response_limit": 32}
TINY_WORKLOADS = {
    name: replace(full, prompt_tokens=48 if full.prompt_tokens else 12, **TINY) for name, full in WORKLOADS.items()
}
