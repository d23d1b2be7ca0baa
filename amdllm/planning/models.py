"""The model of each role, and the folders that must be made for them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amdllm.planning.draft import CRITIC_PATH, POLICY_PATH, Draft
from amdllm.problems import error, first_line, refusal, warning

TINY = "builtin:tiny"


@dataclass(frozen=True)
class StagedModel:
    """The tiny model, or an overlay of `source` with these changes to its config.json."""

    source: str
    changes: dict[str, Any] = field(default_factory=dict)


def assign_models(draft: Draft, example: str = "+recipe=grpo_tiny for the demo") -> None:
    if draft["model"]:
        draft.derive(POLICY_PATH, draft["model"], "From `model`.")
    elif not draft.is_given(POLICY_PATH):
        raise refusal("No model is named.", "model", fix=f"model=ID_OR_DIR, or {example}")
    draft.derive(CRITIC_PATH, draft["model"] or draft[POLICY_PATH], "The critic starts from the same model.")


def plan_models(
    draft: Draft, changes: dict[str, Any], inputs: Path, must_reach: bool, on_cluster: bool
) -> dict[Path, StagedModel]:
    policy, staged = draft[POLICY_PATH], {}
    for source, key in {draft[key]: key for key in reversed(_path_keys(draft))}.items():
        if fault := _fault(source):
            key = key if draft.is_given(key) else "model"
            fix = f"{key}= a hub name in reach, or a folder with config.json and the weights"
            if must_reach and not on_cluster:  # The nodes of a cluster may have what this machine lacks.
                draft.problems.append(error(fault, key, fix=fix))
            else:
                draft.problems.append(warning(f"The model was not checked. {fault}", key, fix=fix))
    for key in _path_keys(draft):
        model = StagedModel(draft[key], changes if draft[key] == policy else {})
        if model.source == TINY or model.changes:
            folder = inputs / ("model" if model.source == policy else "critic")
            staged[folder] = model
            what = f" with {model.changes}" if model.changes else ", made on the spot"
            draft.replace(key, str(folder), f"{model.source}{what}.")
    return staged


class ModelNotFoundError(Exception):
    pass


def fetch_config(source: str) -> Path:
    """The config.json of a model that is not on this machine."""
    if source.startswith((".", "/", "builtin:")) or source.count("/") > 1:
        raise ModelNotFoundError(f"{source} does not exist.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "config.json"))
    except Exception as cause:  # The hub's client raises errors of three libraries.
        message = f"{source} is no folder, and cannot be fetched from the hub: {first_line(cause)}"
        raise ModelNotFoundError(message) from None


def _path_keys(draft: Draft) -> list[str]:
    return [POLICY_PATH, CRITIC_PATH] if draft.has_critic else [POLICY_PATH]


def _fault(source: str) -> str | None:
    if source == TINY or "://" in source or Path(source, "config.json").is_file():
        return None
    if Path(source).exists():
        return f"{source} is not a folder that holds config.json."
    try:
        fetch_config(source)
    except ModelNotFoundError as cause:
        return str(cause)
    return None
