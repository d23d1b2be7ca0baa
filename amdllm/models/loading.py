"""The transformers class that loads a generative model whole, with any vision tower, as verl and vLLM do."""

from typing import Any

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)


def generator_class(config: PretrainedConfig) -> Any:
    is_whole = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def load_generator(source: Any, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    config = options.get("config") or AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    return generator_class(config).from_pretrained(source, trust_remote_code=trust_remote_code, **options)
