"""The `fit.*` keys."""

from typing import Any, Literal

from pydantic import Field

from amdllm.core.config.validation import Count, NonNegative, Positive, Section


class Fit(Section):
    """Supervised training, by `amdllm sft`, `amdllm dpo` and `amdllm reward_model`."""

    command: Literal["sft", "dpo", "reward_model"] | None = Field(
        default=None, description="In a recipe, the command that it is for. Other commands then refuse it."
    )
    batch_size: Count | None = Field(
        default=None,
        description="The rows of a step over all workers. Gradient accumulation is derived from it. By default 8 for "
        "each worker.",
    )
    max_tokens: Count | None = Field(
        default=None,
        description="Longer rows are counted, reported and left out. None is truncated. By default the model's "
        "context.",
    )
    held_out: float = Field(
        default=0.05,
        ge=0,
        lt=1,
        description="The share of the rows that is held out when there is no `data.val_files`. 0 trains on everything.",
    )
    chat_template: str | None = Field(
        default=None,
        description="`plain`, a Jinja file, the template itself, or a model whose template to take. By default the "
        "model's own.",
    )
    centering: NonNegative = Field(
        default=0.01, description="For a reward model, the weight of the loss term that holds its scores around 0."
    )
    beta: Positive = Field(default=0.1, description="For DPO, how strongly the policy is held to the reference.")
    dry_run: bool = Field(
        default=False,
        description="Read the data, show the plan and start nothing. A named `platform` need not be present.",
    )
    args: dict[str, Any] = Field(
        default_factory=dict,
        description="Any of transformers' `TrainingArguments`, as in `fit.args.learning_rate=1e-5`.",
    )
    model_args: dict[str, Any] = Field(
        default_factory=dict,
        description="Any argument of `from_pretrained`, such as `attn_implementation` or `trust_remote_code`.",
    )
