"""Plan each role's model: read its config and chat template, and list the folders that must be made for it."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from amdllm.core.config.workarounds import load_workarounds
from amdllm.core.planning.draft import (
    ACTOR,
    CRITIC_PATH,
    MODEL,
    POLICY_PATH,
    REFERENCE,
    REWARD_MODEL,
    ROLLOUT,
    TEACHER_PATH,
    Draft,
)
from amdllm.core.planning.resources import Reach, Resources
from amdllm.core.problems import error, first_line, reading_fault, refusal, warning
from amdllm.models import chat
from amdllm.models.folders import model_of, partial_copy, require_generator
from amdllm.models.images import PROCESSOR_FILES, ImageGrid
from amdllm.models.size import ModelSize, model_size
from amdllm.models.tiny_config import CHAT_TEMPLATE, CONFIG, WORDS

TINY = "builtin:tiny"
POSITIONS = "max_position_embeddings"
# The reference has no path of its own: verl loads the policy's.
MODEL_KEYS = (
    POLICY_PATH, f"{MODEL}.tokenizer_path", f"{MODEL}.hf_config_path", CRITIC_PATH, "critic.model.tokenizer_path",
    "critic.model.hf_config_path", f"{REWARD_MODEL}.model_path", TEACHER_PATH,
)  # fmt: skip
CONTEXT = f"{ROLLOUT}.max_model_len"


@dataclass(frozen=True)
class StagedModel:
    """The tiny model, or an overlay of `source` with these changes to its config.json."""

    source: str
    changes: dict[str, Any] = field(default_factory=dict)


class ModelNotFoundError(Exception):
    pass


def assign_models(draft: Draft, example: str = "+recipe=grpo_tiny for the demo", generates: bool = True) -> None:
    if draft["model"]:
        draft.derive(POLICY_PATH, draft["model"], "From `model`.")
    elif not draft.is_given(POLICY_PATH):
        raise refusal("No model is named.", "model", fix=f"model=ID_OR_DIR, or {example}")
    draft.derive(CRITIC_PATH, draft["model"] or draft[POLICY_PATH], "The critic starts from the same model.")
    for key in MODEL_KEYS:
        if isinstance(name := draft[key], str) and draft.is_read(key):
            draft.replace(key, model_of(name, _named_by(draft, key)), "The model in that run folder.")
    if generates:
        require_generator(str(draft[POLICY_PATH]), _named_by(draft, POLICY_PATH))


def config_changes(draft: Draft, resources: Resources) -> dict[str, Any]:
    """The changes to config.json for the overlay. A longer context is one, as vLLM never sees override_config."""
    entries = [entry for entry in load_workarounds() if entry.applies(draft.config, resources.nodes[0].versions, {})]
    changes = {key: value for entry in entries for key, value in entry.model_config.items()}
    positions = _overrides(draft, MODEL).get(POSITIONS)
    return changes | ({POSITIONS: positions} if positions else {})


def read_sizes(draft: Draft, changes: dict[str, Any], reach: Reach) -> dict[str, ModelSize]:
    """The size of each role's model. One that cannot be read is left out, with a problem that says so."""
    policy = _read_size(draft, POLICY_PATH, changes, reach)
    sizes = {ACTOR: policy, REFERENCE: policy}
    if draft.has_critic:
        is_same = draft[CRITIC_PATH] == draft[POLICY_PATH]
        sizes["critic"] = policy if is_same else _read_size(draft, CRITIC_PATH, {}, reach)
    return {role: size for role, size in sizes.items() if size}


def read_model(
    draft: Draft, key: str, reach: Reach, changes: dict[str, Any] | None = None, config_path: str | None = None
) -> tuple[dict[str, Any], ModelSize | None]:
    """The config and size of the model at `key`. What cannot be read becomes a problem of the draft."""
    named_by, config = _named_by(draft, key), {}
    source, fix = draft[key], f"{named_by}= a reachable hub name, or a folder with config.json and the weights"
    try:
        config = _read_config(config_path or source) | (changes or {})
        return config, model_size(config)
    except ModelNotFoundError as cause:
        is_missing = reach.has_every_file if _is_path(source) else reach.must and not reach.on_cluster
        if is_missing and "://" not in source:
            draft.problems.append(error(str(cause), named_by, fix=fix))
        else:
            draft.problems.append(warning(f"The model was not checked. {cause}", named_by, fix=fix))
    except (OSError, ValueError) as cause:
        message = f"The config.json of {source} cannot be read: {reading_fault(cause)}."
        draft.problems.append(error(message, named_by, fix=fix))
    except LookupError as cause:
        message = f"Memory, heads and context were not checked: the config.json of {source} has no {cause}."
        draft.problems.append(warning(message, named_by, fix=f"add {cause} to it"))
    return config, None


def read_chat(draft: Draft) -> chat.Chat | None:
    source, template = draft[f"{MODEL}.tokenizer_path"] or draft[POLICY_PATH], draft[f"{MODEL}.custom_chat_template"]
    variables: Any = OmegaConf.to_container(
        draft["data.apply_chat_template_kwargs"] or OmegaConf.create(), resolve=True
    )
    template = template or variables.pop("chat_template", None)
    if source == TINY:
        return chat.Chat(template or CHAT_TEMPLATE, variables=variables)
    try:
        found = chat_of(source, template, variables, bool(draft[f"{MODEL}.trust_remote_code"]))
    except (ModelNotFoundError, OSError, ValueError, LookupError, TypeError) as cause:
        why = f"{source} has no tokenizer" if isinstance(cause, KeyError) else reading_fault(cause).rstrip(".")
        message = f"The lengths of the prompts were not checked: {why}."
        draft.problems.append(warning(message, "model", fix="data.filter_overlong_prompts=true"))
        return None
    if not found.template:
        key = f"{MODEL}.custom_chat_template"
        fix = f"use the model's instruction-tuned version, or give {key} in a recipe"
        draft.problems.append(error(f"{source} has no chat template to turn messages into a prompt.", key, fix=fix))
        return None
    return found


def read_image_grid(draft: Draft) -> ImageGrid | None:
    overrides: Any = OmegaConf.to_container(draft["data.mm_processor_kwargs"] or OmegaConf.create(), resolve=True)
    return image_grid_of(draft[f"{MODEL}.tokenizer_path"] or draft[POLICY_PATH], overrides)


def image_grid_of(source: str, overrides: Mapping[str, Any]) -> ImageGrid | None:
    """None if the model's image processor cannot be read, or is of another kind."""
    with suppress(ModelNotFoundError, OSError, ValueError, AttributeError):
        for path in model_files(source, ("processor_config.json", "preprocessor_config.json")).values():
            settings = json.loads(path.read_bytes())
            if grid := ImageGrid.of(settings.get("image_processor", settings), overrides):
                return grid
    return None


def copy_processor_files(source: str, target: Path) -> None:
    """vLLM cannot load a model that has a vision tower without them, even for text."""
    with suppress(ModelNotFoundError):
        for name, path in model_files(
            source, [each for each in PROCESSOR_FILES if not (target / each).exists()]
        ).items():
            shutil.copyfile(path, target / name)


def lacks_template(source: str) -> bool:
    try:
        return not chat_of(source, None, {}).template
    except (ModelNotFoundError, OSError, ValueError, LookupError, TypeError):
        return False  # Not known.


def use_partial_copies(draft: Draft, resources: Resources) -> None:
    """Offline, replace hub names with their cached folders. Only locally: a cluster's nodes have other caches."""
    for key in (POLICY_PATH, CRITIC_PATH, f"{REWARD_MODEL}.model_path") if resources.embedded else ():
        if isinstance(name := draft[key], str) and draft.is_read(key) and (folder := partial_copy(name)):
            draft.replace(key, str(folder), f"The hub is offline, so the cached files of {name} are used.")


def stage_models(draft: Draft, changes: dict[str, Any], inputs: Path) -> dict[Path, StagedModel]:
    policy, staged = draft[POLICY_PATH], {}
    for key in [POLICY_PATH, CRITIC_PATH] if draft.has_critic else [POLICY_PATH]:
        model = StagedModel(draft[key], changes if draft[key] == policy else {})
        if model.source == TINY or model.changes:
            folder = inputs / ("model" if model.source == policy else "critic")
            staged[folder] = model
            what = f" with {model.changes}" if model.changes else ", generated for this run"
            draft.replace(key, str(folder), f"{model.source}{what}.")
    return staged


def length_key(draft: Draft, part: str) -> str:
    """The key that sets the prompt or response length: the rollout's if it is given, and otherwise the data's."""
    return key if draft.is_given(key := f"{ROLLOUT}.{part}_length") else f"data.max_{part}_length"


def context_limit(draft: Draft, positions: int | None) -> int | None:
    return draft[CONTEXT] or positions


def fetch_config(source: str) -> Path:
    """The config.json of a hub model, from the hub's cache if it is there."""
    if _is_path(source):
        raise ModelNotFoundError(f"{source} does not exist.")
    if path := from_hub(source, "config.json"):
        return path
    raise ModelNotFoundError(f"{source} has no config.json on the hub.")


def from_hub(source: str, name: str) -> Path | None:
    """Fetch one file of a hub model. None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        found = try_to_load_from_cache(source, name) or hf_hub_download(source, name)
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as cause:  # The hub's client raises errors of three libraries.
        message = f"{source} is no folder, and its {name} cannot be fetched from the hub: {first_line(cause)}"
        raise ModelNotFoundError(message) from None
    return Path(found) if isinstance(found, str) else None


def model_files(source: str, names: Sequence[str]) -> dict[str, Path]:
    """Those of the named files that a folder or a hub model has."""
    if Path(source).is_dir():
        return {name: path for name in names if (path := Path(source, name)).is_file()}
    try:
        return {name: found for name in names if (found := from_hub(source, name))}
    except ModelNotFoundError:  # Offline, the hub's cache cannot tell which files a model never had.
        return model_files(str(fetch_config(source).parent), names)


def chat_of(source: str, template: str | None, variables: dict[str, Any], trusts_code: bool = False) -> chat.Chat:
    return chat.read_chat(source, model_files(source, chat.FILES), template, variables, trusts_code)


def _named_by(draft: Draft, key: str) -> str:
    return key if draft.is_given(key) else "model"


def _is_path(source: str) -> bool:
    return source.startswith((".", "/", "builtin:")) or source.count("/") > 1


def _read_size(draft: Draft, key: str, changes: dict[str, Any], reach: Reach) -> ModelSize | None:
    section = key.removesuffix(".path")
    return read_model(draft, key, reach, _overrides(draft, section) | changes, draft[f"{section}.hf_config_path"])[1]


def _overrides(draft: Draft, section: str) -> dict[str, Any]:
    """A section's override_config. Megatron scripts nest it under `model_config`, which verl then prefers."""
    given: Any = OmegaConf.to_container(draft[f"{section}.override_config"] or OmegaConf.create(), resolve=True)
    return nested if isinstance(nested := given.get("model_config"), dict) else given


def _read_config(source: str) -> dict[str, Any]:
    if source == TINY:
        return CONFIG | {"vocab_size": len(WORDS)}
    path = Path(source, "config.json")
    if "://" in source:
        raise ModelNotFoundError(f"Only verl can open {source}.")
    if Path(source).exists() and not path.is_file():
        raise ModelNotFoundError(f"{source} is not a folder that holds config.json.")
    config = json.loads((path if path.is_file() else fetch_config(source)).read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    return config
