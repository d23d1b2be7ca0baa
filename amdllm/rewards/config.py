"""The `scoring.*`, `judge.*` and `sandbox.*` keys."""

import math
from typing import Any, Literal

from pydantic import Field

from amdllm.core.config.validation import Count, CountOrZero, Positive, Section

SANDBOX_URL = "reward.sandbox_fusion.url"
WAITING_TIMEOUT_S = 300.0


class Scoring(Section):
    """How responses are scored."""

    scorer: Any = Field(
        default=None,
        description="A scorer's name, a list of names to add up, or names with weights. By default `environment` "
        "and `custom` where they are named, or else `reward_model` if one is enabled, and otherwise `by_source`.",
    )
    pattern: str | None = Field(default=None, description="The regular expression of the scorer `pattern`.")
    format: str = Field(
        default=r"^\s*<think>.*?</think>\s*<answer>.*?</answer>\s*$",
        description="The regular expression of the scorer `format`. The default asks for `<think>...</think>`, then "
        "`<answer>...</answer>`, and nothing else.",
    )
    timeout_s: float = Field(
        default=30.0,
        gt=0,
        le=86400,
        description=f"The deadline of one call of the reward. By default {WAITING_TIMEOUT_S:g} with `code` or `judge`.",
    )
    max_failed_share: float = Field(
        default=0.05, ge=0, le=1, description="The share of a batch that may go without a score. 1 never stops a run."
    )
    failed_score: float | None = Field(
        default=None,
        gt=-math.inf,
        lt=math.inf,
        description="The score of a failed call. By default the lowest score of the batch, and at most 0 or the "
        "lowest score of the reward dry run.",
    )
    processes: CountOrZero = Field(
        default=16,
        description="The most scoring processes of each reward worker. With 0, verl's own threads call your function.",
    )
    rehearse: bool = Field(
        default=True,
        description="`false` skips the reward dry run, for a function that works only during a run or costs money to "
        "call.",
    )
    trl_format: Literal["text", "messages"] | None = Field(
        default=None,
        description="The form of `prompts` and `completions` for a reward function in TRL's style. By default that "
        "of the data's prompts.",
    )
    trl_numbers: bool | None = Field(
        default=None,
        description="Whether such a function gets the ground truth as a number. By default as the data holds it.",
    )


class Judge(Section):
    """The scorer `judge`. Its API key is the variable `AMDLLM_JUDGE_API_KEY`."""

    url: str | None = Field(default=None, description="An OpenAI-compatible endpoint, such as `http://HOST:8000/v1`.")
    model: str | None = Field(default=None, description="The model's name at that endpoint.")
    rubric: str | None = Field(default=None, description="How to grade a response, as text or as a .txt or .md file.")
    max_score: Positive = Field(default=10.0, description="The top of the judge's scale, which becomes a reward of 1.")
    concurrency: Count = Field(
        default=32, description="The most requests in flight, over all reward workers. Each worker gets at least one."
    )
    request: dict[str, Any] = Field(
        default_factory=dict,
        description="More fields of each request, such as `max_tokens`. `temperature` is 0, and `null` leaves it out.",
    )


class Sandbox(Section):
    """The limits on a program that the scorer `code` runs, for each test."""

    cpu_s: Positive = Field(
        default=6.0, description="CPU time, in whole seconds. The clock may run three times as long."
    )
    memory_mib: int = Field(default=1024, ge=64, description="The address space of a process, and the scratch folder.")
    processes: Count = Field(default=8, description="Processes and threads.")
    output_mib: Count = Field(default=64, description="The size of the input, of the output, and of any file.")
