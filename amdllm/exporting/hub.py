"""Upload an export's model or adapter to the Hugging Face Hub."""

import json
from pathlib import Path

from amdllm.core.files import MANIFEST, MODEL_FILES
from amdllm.core.problems import RunFailure, first_line, refusal


def create_repository(name: str, is_public: bool) -> str:
    """Create the repository unless it exists, and return its full name. It comes first, as merging takes minutes."""
    from huggingface_hub import HfApi

    try:
        repository = HfApi().create_repo(name, private=not is_public, exist_ok=True).repo_id
        is_private = HfApi().repo_info(repository).private
    except Exception as cause:  # The hub's client raises errors of three libraries.
        fix = "give OWNER/NAME, and export an HF_TOKEN that may write there"
        raise refusal(f"The repository {name} cannot be used: {first_line(cause)}", "--push", fix=fix) from None
    if not (is_private or is_public):
        raise refusal(f"{repository} is public.", "--push", fix="--public, or the name of another repository")
    return repository


def upload(folder: Path, repository: str, step: int) -> str:
    """Upload in one commit, and return its URL. Files that the user has put in the folder stay here."""
    from huggingface_hub import HfApi

    names = json.loads((folder.parent / MANIFEST).read_bytes())["files"]
    own = [name.removeprefix(f"{folder.name}/") for name in names if name.startswith(f"{folder.name}/")]
    try:
        commit = HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=[name for name in own if name != MANIFEST],
            delete_patterns=list(MODEL_FILES) if folder.name == "model" else None,  # An earlier model's other shards.
            commit_message=f"Upload step {step}",
        )
    except Exception as cause:
        raise RunFailure(f"{folder} is written, but could not be uploaded: {first_line(cause)}") from None
    return commit.commit_url
