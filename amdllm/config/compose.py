"""verl's config, then our keys, the recipe and the command line, composed without importing verl."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amdllm.config.arguments import Arguments, read_arguments
from amdllm.config.recipes import read_yaml, recipe_chain
from amdllm.config.schema import check_own_keys, own_defaults
from amdllm.config.shipped import CONF
from amdllm.problems import Refusal, first_line, nearest, refusal

WITHOUT_VERL = CONF / "without_verl"


@dataclass(frozen=True)
class Job:
    """What the user asked for, before anything is derived."""

    name: str
    config: DictConfig
    given: frozenset[str]  # The keys that the user or the recipe set.
    stock: dict[str, Any]  # Every key without them, flat.
    has_recipe: bool


def compose_job(words: Sequence[str], needs_verl: bool = True) -> Job:
    arguments = read_arguments(words)
    recipes = recipe_chain(arguments.recipe) if arguments.recipe is not None else []
    folder = _primary_folder(arguments) if needs_verl or find_spec("verl") else WITHOUT_VERL
    if folder == WITHOUT_VERL:
        recipes = [layer for layer in recipes if "defaults" not in layer]  # Choices among verl's groups.
    stock = _stock(folder, arguments.config_name)
    try:
        config = _compose(folder, arguments.config_name, recipes, [str(o.input_line) for o in arguments.overrides])
    except Refusal as refused:
        raise _with_spelling_help(refused, stock) from None
    if arguments.model is not None:
        config.model = arguments.model
    check_own_keys(config)

    layers = [*recipes, *({override.key_or_group: override.value()} for override in arguments.overrides)]
    if _is_the_users(folder):
        layers.append(read_yaml(folder / f"{arguments.config_name.removesuffix('.yaml')}.yaml"))
    given = frozenset(key for layer in layers for key in flatten(layer))
    return Job(Path(arguments.recipe or "run").stem, config, given, stock, bool(recipes))


def flatten(tree: Any) -> dict[str, Any]:
    def leaves(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(node, dict) and node:
            for key, child in node.items():
                yield from leaves(child, (*path, str(key)))
        elif path:
            yield ".".join(path), node

    return dict(leaves(OmegaConf.to_container(tree) if isinstance(tree, DictConfig) else tree, ()))


def verl_config_folder() -> Path:
    """Hydra's pkg:// would import verl, and with it torch."""
    spec = find_spec("verl")
    if spec is None or spec.origin is None:
        raise refusal("Training needs verl, which is not installed.", fix="install amdllm with its [train] extra")
    return Path(spec.origin).parent / "trainer" / "config"


def _primary_folder(arguments: Arguments) -> Path:
    """verl's own command takes a relative --config-path from the folder of its main module."""
    folder = verl_config_folder()
    if arguments.config_path is None:
        return folder
    beside_verl = folder.parent / arguments.config_path
    return folder if beside_verl == folder else Path(arguments.config_path).expanduser().resolve()


def _is_the_users(folder: Path) -> bool:
    return folder != WITHOUT_VERL and folder != verl_config_folder()


@cache
def _stock(folder: Path, primary: str) -> dict[str, Any]:
    return flatten(_compose(folder, primary, [], []))


def _compose(folder: Path, primary: str, recipes: list[dict[str, Any]], overrides: list[str]) -> DictConfig:
    store = ConfigStore.instance()
    names = [f"layer{index}" for index in range(len(recipes) + 1)]
    for name, layer in zip(names, [own_defaults(), *recipes], strict=True):
        store.store(name, layer, group=f"amdllm/{name}", package="_global_")
    layers = [f"+amdllm/{name}={name}" for name in names]
    if _is_the_users(folder):
        layers.append(f"hydra.searchpath=['file://{verl_config_folder()}']")
    try:
        with hydra.initialize_config_dir(str(folder), version_base=None):
            return hydra.compose(primary, [*layers, *overrides])
    except (HydraException, OmegaConfBaseException, ValueError) as cause:
        detail = str(cause).partition("Config search path")[0].strip().splitlines()
        because = f" ({first_line(cause.__cause__)})" if cause.__cause__ and len(detail) == 1 else ""
        raise refusal(detail[0] + because, fix=" ".join(map(str.strip, detail[1:])) or "check that setting") from None


def _with_spelling_help(refused: Refusal, stock: dict[str, Any]) -> Refusal:
    unknown = re.match(r"Could not override '(.+?)'\.$", refused.problems[0].message)
    if not unknown:
        return refused
    key = unknown[1]
    guess = nearest(key, stock) or next((known for known in stock if known.endswith(f".{key}")), None)
    add = f"+{key}=... to add a new key"
    return refusal(f"There is no key {key}.", key, fix=f"{guess}=..., or {add}" if guess else add)
