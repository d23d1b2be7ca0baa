"""The `saved_rollouts.*` and `tuned_path.*` keys. A worker reads the latter from its environment."""

import os
from collections.abc import Mapping

from pydantic import Field

from amdllm.core.config.validation import CountOrZero, Positive, Section

VARIABLE = "AMDLLM_TUNED_PATH"


class SavedRollouts(Section):
    """The training samples that a run keeps for [`amdllm rollouts`](runs.md#saved-rollouts) and the report."""

    groups: CountOrZero = Field(default=16, description="The most groups of a step, chosen at random. 0 keeps none.")
    step_mb: Positive = Field(default=2.0, description="The most megabytes of a step.")
    run_mb: Positive = Field(
        default=256.0, description="The most megabytes of a run. Beyond it, steps are thinned evenly."
    )


class TunedPath(Section):
    """The tuned path, which makes a training step faster than verl's own. Each part has a switch.

    The supervised commands read `enabled`, `packed_attention` and `fused_experts`. `sft` and `dpo` also read
    `fused_head`, and `reward_model` and `dpo` read `shared_prompts`.
    """

    enabled: bool = Field(default=True, description="`false` turns every part off, and trains on verl's own path.")
    packed_attention: bool = Field(default=True, description="Attention without padding, with or without flash-attn.")
    fused_head: bool = Field(default=True, description="The output layer never holds the whole logits.")
    fused_layers: bool = Field(
        default=True, description="On a GPU, one pass over memory for each norm, SwiGLU and rotary embedding."
    )
    fused_experts: bool = Field(default=True, description="On a GPU, Triton kernels for a mixture's experts.")
    fused_optimizer: bool = Field(default=True, description="On a GPU, PyTorch's fused AdamW.")
    shared_prompts: bool = Field(default=True, description="A prompt is computed once for all its responses.")
    skip_zero_gradients: bool = Field(
        default=True, description="The update leaves out samples whose advantage is zero."
    )
    reuse_log_probs: bool = Field(
        default=True, description="The first mini-batch needs no forward pass for its old log-probabilities."
    )
    resident_reference: bool = Field(
        default=True,
        description="The reference model stays on the GPU unless `ref.fsdp_config.param_offload` is on, which the "
        "memory plan decides if you do not. verl always fetches it from host memory, for each micro-batch.",
    )
    decode_attention: bool = Field(
        default=True, description="With vLLM 0.32, a Triton attention for decode steps, wherever it is the faster."
    )
    fused_sampler: bool = Field(
        default=True, description="With vLLM 0.32, one pass over the logits for a token and its log-probability."
    )
    multi_step: bool = Field(
        default=True, description="With vLLM 0.32, several decode steps for one decision of its scheduler."
    )
    speculation: bool = Field(
        default=True,
        description="With vLLM 0.32, lossless speculative decoding with no draft model. Unless you set this key, it is "
        "only for a response limit above 1,024 tokens.",
    )
    quick_start: bool = Field(default=True, description="Less waiting before the first step.")
    quick_steps: bool = Field(default=True, description="Less waiting around the model's work in each step.")


def wanted_parts(keys: Mapping[str, bool]) -> list[str]:
    """The parts of the tuned path that are on, given the keys under `tuned_path`."""
    return [name for name, wanted in keys.items() if wanted and keys["enabled"] and name != "enabled"]


def wanted_here() -> list[str]:
    """The parts of the tuned path that are on, as a worker of the run sees them."""
    return os.environ.get(VARIABLE, "").split(",")


def is_wanted(part: str) -> bool:
    return part in wanted_here()
