"""Check that a model can see the examples' images, and count the tokens that they become."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from amdllm.core.problems import Refusal, refusal
from amdllm.data.images import added_tokens
from amdllm.data.records import DataError
from amdllm.evaluation.examples import Example
from amdllm.evaluation.models import ModelSpec
from amdllm.models.images import ImageGrid
from amdllm.models.plan import image_grid_of


@dataclass(frozen=True)
class Vision:
    grid: ImageGrid
    processor_options: dict[str, Any]
    added_tokens: dict[str, int]  # By each example's key, beyond the one token that its prompt has for each image.


def plan_vision(spec: ModelSpec, folder: str, examples: Sequence[Example]) -> Vision | None:
    if not (with_images := [example for example in examples if example.images]):
        return None
    if not (grid := image_grid_of(spec.tokenizer or folder, spec.processor_options)):
        message = f"{with_images[0].reward_input.place} has images, and {spec.name} has no image processor like Qwen's."
        raise refusal(message, fix="use one of Qwen's vision-language models, or data without images")
    try:
        added = {example.key: added_tokens(example.images, grid, example.reward_input.place) for example in examples}
    except DataError as cause:
        raise Refusal(cause.for_flags()) from None
    return Vision(grid, spec.processor_options, added)


def require_placeholders(
    spec: ModelSpec, image_token: int | None, examples: Sequence[Example], prompts: Mapping[str, tuple[int, ...]]
) -> None:
    for example in examples:
        if (count := prompts[example.key].count(image_token)) != len(example.images):
            message = (
                f"{example.reward_input.place} has {len(example.images)} images, and the chat template of {spec.name} "
                f"leaves a place for {count}."
            )
            raise refusal(message, fix="use a chat template that takes images")
