"""What transformers and verl's older trainer import from here. transformers has its own equivalents of two."""

from importlib import import_module

from torch import Tensor
from transformers.modeling_flash_attention_utils import _pad_input as pad_input
from transformers.modeling_flash_attention_utils import _unpad_input as unpad_input

__all__ = ["index_first_axis", "pad_input", "rearrange", "unpad_input"]


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def rearrange(*arguments: object, **sizes: int) -> Tensor:
    return import_module("einops").rearrange(*arguments, **sizes)
