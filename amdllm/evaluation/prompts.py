"""Prepare a model for generation: find its folder, and turn each example into its prompt's tokens."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amdllm.core.problems import first_line, reading_fault, refusal
from amdllm.data.images import with_image_parts
from amdllm.data.messages import with_arguments
from amdllm.data.records import Reading, Record
from amdllm.evaluation.examples import Example
from amdllm.evaluation.models import ModelSpec
from amdllm.evaluation.vision import Vision, plan_vision, require_placeholders
from amdllm.models.chat import Chat
from amdllm.models.folders import WEIGHT_SUFFIXES, local_folder, partial_copy, write_overlay
from amdllm.models.plan import TINY, ModelNotFoundError, fetch_config
from amdllm.models.size import ModelSize, model_size
from amdllm.models.tiny_config import WORDS

GIVE_MODEL = "give a run folder, a reachable hub name, or a folder with config.json, the tokenizer and the weights"
ANOTHER_BASE = "--base MODEL, or --no-base"


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    folder: str  # Or a hub name.
    weights: str  # An identity, which is equal for models that load the same weights and context length.
    size: ModelSize | None
    prompts: dict[str, tuple[int, ...]]  # By each example's key, with one token for each image.
    vision: Vision | None = None  # None if no example has images.

    @property
    def positions(self) -> int | None:
        return self.size.positions if self.size else None

    def prompt_tokens(self, example: Example) -> int:
        return len(self.prompts[example.key]) + (self.vision.added_tokens[example.key] if self.vision else 0)

    def tokenizer(self) -> Any:
        return _chat_tokenizer(self.spec, self.folder)


def prepare_model(spec: ModelSpec, changes: Mapping[str, Any], examples: Sequence[Example], scratch: Path) -> Model:
    """`changes` are those that the workarounds make to the model's config.json."""
    try:
        folder = _folder(spec, changes, scratch)
        config = _config(folder)
    except (ModelNotFoundError, OSError, ValueError, TypeError) as cause:
        raise _unloadable(spec, cause) from None
    size = None
    with suppress(LookupError):
        size = model_size(config)
    source = str(Path(spec.source).resolve()) if os.access(spec.source, os.F_OK) else spec.source
    weights = json.dumps([source, size and size.positions])
    vision = plan_vision(spec, folder, examples)
    prompts = _prompts(spec, folder, examples)
    if vision:
        require_placeholders(spec, config.get("image_token_id"), examples, prompts)
    return Model(spec, folder, weights, size, prompts, vision)


def _folder(spec: ModelSpec, changes: Mapping[str, Any], scratch: Path) -> str:
    """The folder to load. A run's overlay is rebuilt if its links are broken, as they are on another machine."""
    if spec.staged and _has_weights(spec.staged):
        return str(spec.staged)
    folder = Path(tempfile.mkdtemp(dir=scratch), "model")
    if spec.source == TINY:
        from amdllm.models.tiny import write_tiny_model

        write_tiny_model(folder, WORDS)
        return str(folder)
    if spec.staged and (spec.staged / "config.json").is_file():
        changes = json.loads((spec.staged / "config.json").read_bytes())
    if not changes:
        return str(partial_copy(spec.source) or spec.source)
    _config(spec.source)
    write_overlay(folder, local_folder(spec.source), changes)
    return str(folder)


def _config(folder: str) -> dict[str, Any]:
    if not (path := Path(folder)).exists():
        return dict(json.loads(fetch_config(folder).read_bytes()))
    if not (path / "config.json").is_file() or not _has_weights(path):
        raise ModelNotFoundError("it is not a folder with config.json and weights")
    return dict(json.loads((path / "config.json").read_bytes()))


def _has_weights(folder: Path) -> bool:
    return folder.is_dir() and any(path.suffix in WEIGHT_SUFFIXES and path.exists() for path in folder.iterdir())


def _chat_tokenizer(spec: ModelSpec, folder: str) -> Any:
    tokenizer = _tokenizer(spec.tokenizer or folder, spec)
    template_owner = _tokenizer(spec.template_from, spec) if spec.template_from and not spec.template else tokenizer
    if not (spec.template or template_owner.chat_template):
        fix = "use the model's instruction-tuned version, or put a chat_template.jinja in its folder"
        raise refusal(f"{spec.name} has no chat template to turn messages into a prompt.", fix=fix)
    tokenizer.chat_template = spec.template or template_owner.chat_template
    return tokenizer


def _prompts(spec: ModelSpec, folder: str, examples: Sequence[Example]) -> dict[str, tuple[int, ...]]:
    """Tokenize the prompts as verl does: through the chat template, with no special tokens added."""
    tokenizer, texts = _chat_tokenizer(spec, folder), []
    options = spec.variables | {"add_generation_prompt": True, "tokenize": False}
    chat = Chat(tokenizer.get_chat_template(), variables=tokenizer.special_tokens_map | spec.variables)
    reading = Reading(arguments_as_text=chat.takes_arguments_as_text)
    for example in examples:
        place = example.reward_input.place
        try:
            messages = with_arguments(deepcopy(example.messages), Record(place, {}, 0), reading)
            conversation = with_image_parts(messages) if example.images else messages
            texts.append(tokenizer.apply_chat_template(conversation, **options))
            chat.require_every_message(messages, is_prompt=True)
        except Exception as cause:  # A template is a program, and can raise anything.
            message = f"{place} is refused by the chat template of {spec.name}: {first_line(cause)}"
            raise refusal(message, fix="correct it or remove it") from None
    prompts = tokenizer(texts, add_special_tokens=False)["input_ids"]
    if empty := [example.reward_input.place for example, prompt in zip(examples, prompts, strict=True) if not prompt]:
        raise refusal(f"The tokenizer of {spec.name} produces no tokens for {empty[0]}.", fix=GIVE_MODEL)
    return {example.key: tuple(prompt) for example, prompt in zip(examples, prompts, strict=True)}


def _tokenizer(source: str, spec: ModelSpec) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=spec.trusts_code)
    except Exception as cause:  # Of transformers, tokenizers or the hub's client.
        raise _unloadable(spec, cause) from None


def _unloadable(spec: ModelSpec, cause: Exception) -> Exception:
    what = f"The base model {spec.name}" if spec.template_from else spec.name
    fix = ANOTHER_BASE if spec.template_from else GIVE_MODEL
    if "trust_remote_code" in str(cause):
        fix = "--trust-remote-code"
    return refusal(f"{what} cannot be loaded: {reading_fault(cause).rstrip('.')}.", fix=fix)
