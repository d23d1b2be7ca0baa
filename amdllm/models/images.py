"""How many tokens an image becomes in a Qwen vision-language model's prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from amdllm.models.size import first_size

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
LOADED_TOKENS = (4, 16_384)  # verl first resizes each image to within these, with qwen-vl-utils.
MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class ImageGrid:
    """Each square of `side` pixels is a token. An image is resized to whole squares, and to an area within limits."""

    side: int
    min_pixels: int
    max_pixels: int

    @classmethod
    def of(cls, processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self | None:
        """From the image processor's config and `data.mm_processor_kwargs`. None if it has no such grid."""
        layers = [
            part for each in (overrides, processor) for part in (each, each.get("size")) if isinstance(part, Mapping)
        ]
        names = ("patch_size",), ("merge_size",), ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")
        patch, merge, least, most = (first_size(layers, each) for each in names)
        return cls(patch * merge, least, most) if patch and merge and least and most else None

    def tokens(self, height: int, width: int, options: Mapping[str, Any]) -> int:
        """`options` are those that a row may give beside its image."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(f"its sides, {width} and {height}, differ by more than a factor of {MAX_ASPECT_RATIO}")
        least, most = (count * self.side**2 for count in LOADED_TOKENS)
        if "resized_height" in options and "resized_width" in options:
            height, width = options["resized_height"], options["resized_width"]
        else:
            least, most = options.get("min_pixels") or least, options.get("max_pixels") or most
        rows, columns = self._squares(height, width, least, most)
        return math.prod(self._squares(rows * self.side, columns * self.side, self.min_pixels, self.max_pixels))

    def _squares(self, height: int, width: int, least: int, most: int) -> tuple[int, int]:
        rows, columns = round(height / self.side), round(width / self.side)
        if (area := rows * columns * self.side**2) > most:
            shrink = math.sqrt(height * width / most)
            return max(int(height / shrink / self.side), 1), max(int(width / shrink / self.side), 1)
        if area < least:
            growth = math.sqrt(least / (height * width))
            return math.ceil(height * growth / self.side), math.ceil(width * growth / self.side)
        return rows, columns
