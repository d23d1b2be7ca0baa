"""The `environment.*` keys."""

from typing import Any

from pydantic import Field

from amdllm.core.config.validation import Count, Positive, Section

AGENT_NAME = "environment_agent"  # Of the agent loop that plays episodes in verl.


class EnvironmentKeys(Section):
    """A multi-turn [environment](environments.md): a class with `reset` and `step`."""

    path: str | None = Field(default=None, description="The file that has the class, or `pkg://MODULE`.")
    name: str | None = Field(default=None, description="The class. By default the only one there with both methods.")
    kwargs: dict[str, Any] = Field(default_factory=dict, description="The arguments of its constructor.")
    max_turns: Count = Field(default=10, description="An episode ends after this many of the model's turns.")
    max_turn_tokens: Count | None = Field(
        default=None, description="The most tokens of one turn. By default what is left of `data.max_response_length`."
    )
    timeout_s: Positive = Field(default=60.0, description="The deadline of one call of `reset`, `step` or `close`.")
    concurrency: Count | None = Field(
        default=None,
        description="The most episodes at once, over all agent workers. Each worker gets at least one. By default no "
        "limit in training, and 1,024 in `evaluate`.",
    )
