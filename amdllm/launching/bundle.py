"""The bundle that is uploaded to the nodes: the user's folder, the files that the job names, and amdllm itself."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import yaml

import amdllm
from amdllm.core.config.arguments import read_arguments
from amdllm.core.config.recipes import recipe_chain
from amdllm.core.config.shipped import CONF, RECIPES
from amdllm.core.config.trees import flatten
from amdllm.core.files import updating
from amdllm.core.planning.paths import INPUTS, expanded
from amdllm.core.problems import reading_fault, refusal
from amdllm.launching.request import LaunchRequest
from amdllm.models.folders import wrapped_model
from amdllm.models.plan import MODEL_KEYS

MODELS = ("model", *MODEL_KEYS)
PATH_KEYS = dict.fromkeys(
    (*MODELS, *INPUTS, "tune.replay", "tune.gemms", "tuning_run", "fit.chat_template", "judge.rubric")
)
# SkyPilot reads this file in place of .gitignore, which may well list the folder that the bundle is in.
BUNDLE_MARKER = ".skyignore"
_NON_SOURCE_MARKERS = ("run.json", "pyvenv.cfg", "conda-meta", f"code/{BUNDLE_MARKER}")
MAX_MIB = 400  # Ray takes no package above 512 MiB.
# These keys name single files, which are uploaded from anywhere. For other keys, an absolute path is on the nodes.
UPLOADED_KEYS = ("recipe", "reward.custom_reward_function.path", "tune.replay")


def named_paths(request: LaunchRequest) -> Iterator[tuple[str, Path]]:
    """Each path that the job names, as written, with its key. Some are hub names, or exist only on the nodes."""
    return iter(dict.fromkeys(named for run in request.runs for named in _named_by(run)))


def write_bundle(request: LaunchRequest, target: Path) -> LaunchRequest:
    """Write the bundle, and return the request with its paths pointing into it."""
    inside, outside = _locate_named(request)
    files = _within_limit(chain(_source_files(), inside))
    moved = {key: Path("outside", key, path.name) for key, path in outside.items()}
    try:
        with updating(target, ["amdllm/*", "outside/*"]) as copy:
            for path in files:
                _copy(path, copy / path)
            for key, path in outside.items():
                (_copy_recipe if key == "recipe" else _copy)(path, copy / moved[key])
            copy_amdllm(copy)
    except OSError as cause:
        message = f"{cause.filename} cannot be copied for the nodes: {reading_fault(cause)}."
        raise refusal(message, fix="correct that, or launch from a folder that holds only what the job needs") from None
    return request.with_paths({key: str(path) for key, path in moved.items()})


def copy_amdllm(folder: Path) -> None:
    """Copy amdllm in the wheel's layout, so that the nodes run the version that checked the job."""
    for source, name in [(Path(amdllm.__file__).parent, "."), (CONF, "conf"), (RECIPES, "recipes")]:
        for path in source.rglob("*"):
            if path.is_file() and path.parent.name != "__pycache__":
                _copy(path, folder / "amdllm" / name / path.relative_to(source))
    (folder / BUNDLE_MARKER).touch()


def _named_by(request: LaunchRequest) -> Iterator[tuple[str, Path]]:
    recipe = None if request.takes_flags else read_arguments(request.argv).recipe
    if recipe and recipe.lower().endswith((".yaml", ".yml")):
        yield "recipe", expanded(recipe, "recipe")
    for key in PATH_KEYS:
        value = request[key] if key in request.job.given or key == "model" else None
        for text in [value] if isinstance(value, str | int | float) else value or []:
            if "://" not in (path := str(text).removeprefix("file://")):
                named = expanded(path, key)
                yield key, wrapped_model(named) if key in MODELS else named  # Without a run's checkpoints.


def _source_files() -> Iterator[Path]:
    """The files of the current folder, except hidden and git-ignored ones, environments, runs and amdllm itself."""
    left_out = {Path("amdllm"), *_ignored_by_git()}

    def is_source(path: Path) -> bool:
        is_marked = any(os.path.exists(path / mark) for mark in _NON_SOURCE_MARKERS)  # noqa: PTH110 (it never raises)
        return not (path in left_out or path.name.startswith((".", "__pycache__")) or is_marked)

    for parent, folders, files in os.walk("."):
        folders[:] = [name for name in folders if is_source(Path(parent, name))]
        yield from (path for name in files if is_source(path := Path(parent, name)) and path.is_file())


def _ignored_by_git() -> list[Path]:
    listing = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    with suppress(FileNotFoundError):
        return [Path(os.fsdecode(name)) for name in subprocess.run(listing, capture_output=True).stdout.split(b"\0")]
    return []


def _locate_named(request: LaunchRequest) -> tuple[list[Path], dict[str, Path]]:
    """The named files inside the current folder, and by key those to upload from outside it."""
    inside: list[Path] = []
    outside: dict[str, Path] = {}
    for key, path in named_paths(request):
        is_inside, is_here = not path.is_absolute() and ".." not in path.parts, os.access(path, os.F_OK)
        if is_here and is_inside:
            inside += _files_in(path)
        elif is_here and key in UPLOADED_KEYS:
            if any((key, path) not in named_paths(run) for run in request.runs):
                message = f"{path} is outside this folder, and a swept file is uploaded only from inside it."
                raise refusal(message, key, fix="copy it into this folder")
            outside[key] = path
        elif not path.is_absolute() and (is_here or key in UPLOADED_KEYS[1:]):
            why = "is outside this folder, so it would not be uploaded" if is_here else "does not exist"
            raise refusal(f"{path} {why}.", key, fix="give a path inside this folder, or an absolute one on the nodes")
    return inside, outside


def _files_in(path: Path) -> Iterator[Path]:
    return filter(Path.is_file, [path, *path.rglob("*")])


def _within_limit(files: Iterable[Path]) -> set[Path]:
    """Collect the files, and refuse as soon as they exceed `MAX_MIB`, since the folder may be a whole home."""
    seen, sizes, total = set[Path](), Counter[str](), 0
    for path in files:
        size = 0 if path in seen else path.stat().st_size
        seen.add(path)
        sizes[path.parts[0]] += size
        if (total := total + size) > MAX_MIB << 20:
            [(largest, _)] = sizes.most_common(1)
            message = f"More than {MAX_MIB} MiB would be uploaded to the nodes. The largest part is {largest}."
            fix = "launch from a smaller folder or have git ignore that; give models and data as paths on the nodes"
            raise refusal(message, fix=fix)
    return seen


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # An earlier copy may be read-only.
    shutil.copy(source, target)


def _copy_recipe(source: Path, target: Path) -> None:
    """Copy a recipe merged with those that it extends, which are not uploaded."""
    layers = recipe_chain(str(source))
    choices = [layer["defaults"][0] for layer in layers if "defaults" in layer]
    settings = {key: value for layer in layers if "defaults" not in layer for key, value in flatten(layer).items()}
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(yaml.safe_dump({"defaults": choices} | settings, sort_keys=False), encoding="utf-8")
