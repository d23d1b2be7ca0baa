"""A row's images as the chat template and the model get them."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from amdllm.core.problems import first_line
from amdllm.data.prompts import IMAGE
from amdllm.data.records import DataError
from amdllm.models.images import ImageGrid


def with_image_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Split each text at its image markers, as verl does before it applies the template."""

    def parts(text: str) -> list[dict[str, str]]:
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]

    return [
        {**each, "content": parts(each["content"])} if isinstance(each["content"], str) else each for each in messages
    ]


def added_tokens(images: Sequence[Any], grid: ImageGrid, place: str) -> int:
    """The images' tokens beyond the one that the template writes for each. One at a URL is not fetched."""
    from PIL import Image

    total = 0
    for number, image in enumerate(images, 1):
        options = _options_of(image)
        try:
            if source := _source_of(options):
                with Image.open(source) as opened:
                    total += grid.tokens(opened.height, opened.width, options) - 1
        except (OSError, ValueError, TypeError, Image.DecompressionBombError) as cause:
            why = "it is in no known format" if isinstance(cause, Image.UnidentifiedImageError) else first_line(cause)
            raise DataError(f"Image {number} of {place}", f"cannot be used: {why}") from None
    return total


def is_at_url(image: Any) -> bool:
    return _source_of(_options_of(image)) is None


def load_image(image: Any, grid: ImageGrid) -> Any:
    """Open and resize an image with the library that verl uses."""
    from PIL import Image
    from qwen_vl_utils import fetch_image

    options = _options_of(image)
    opened = {"image": Image.open(source)} if (source := _source_of(options)) else {}
    return fetch_image(options | opened, image_patch_size=grid.side // 2)  # A token covers 2 x 2 patches.


def _options_of(image: Any) -> dict[str, Any]:
    """Return the image as a dict, without the null fields that Parquet adds where only other rows have a value."""
    options = image if isinstance(image, dict) else {"image": image}
    return {name: value for name, value in options.items() if value is not None}


def _source_of(image: Mapping[str, Any]) -> io.BytesIO | str | None:
    if image.get("bytes"):
        return io.BytesIO(image["bytes"])
    name = str(image.get("image") or image.get("image_url") or "").removeprefix("file://")
    if name.startswith("data:"):
        return io.BytesIO(base64.b64decode(name.partition(",")[2]))
    return None if "://" in name else name
