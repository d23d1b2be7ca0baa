"""Keep secrets out of a launched command's settings, which end up in files, logs and process lists."""

import os
from dataclasses import replace

from amdllm.core.config.arguments import key_of, read_arguments
from amdllm.core.config.recipes import mode_chain, recipe_chain
from amdllm.core.config.secrets import holds_secret
from amdllm.core.config.trees import flatten
from amdllm.core.problems import refusal
from amdllm.core.secrets import JUDGE_API_KEY, map_texts
from amdllm.launching.request import LaunchRequest

RAY_TOKEN = "RAY_AUTH_TOKEN"
MIN_EXPORTED_LENGTH = 12  # A shorter value could be part of a path by chance.


def with_secrets_by_name(request: LaunchRequest) -> LaunchRequest:
    """Refuse a secret that is written out, and add the variables named in settings to `launcher.secrets`."""
    for run in request.runs:
        _refuse_written_secrets(run)
    names = (name for run in request.runs for name in run.job.secrets)
    has_judge = any(run.job.config.get("judge", {}).get("url") for run in request.runs)
    secrets = tuple(dict.fromkeys([*request.options.secrets, *names, *[JUDGE_API_KEY] * has_judge]))
    return replace(request, options=request.options.model_copy(update={"secrets": secrets}))


def _refuse_written_secrets(request: LaunchRequest) -> None:
    options, settings = request.options, {}
    if not request.takes_flags:
        given = read_arguments(request.argv)
        layers = recipe_chain(given.recipe) if given.recipe else []
        layers += [layer for mode in given.modes for layer in mode_chain(mode)]
        layers += [{override.key_or_group: override.value()} for override in given.overrides]
        settings = {key: value for layer in layers for key, value in flatten(layer).items()}
    settings |= {key_of(arg): arg.partition("=")[2] for arg in request.argv if key_of(arg) not in settings}
    settings |= flatten({"launcher": {"env": options.env, "resources": options.resources, "sbatch": options.sbatch}})
    settings |= {"launcher.setup": options.setup, "launcher.storage": options.storage}
    exported = [
        value for name in (*options.secrets, RAY_TOKEN) if len(value := os.environ.get(name, "")) >= MIN_EXPORTED_LENGTH
    ]

    def without_secret(text: str, name: str) -> str:
        return "" if holds_secret(text, name.rpartition(".")[2]) or any(secret in text for secret in exported) else text

    if keys := sorted(key for key, value in settings.items() if map_texts(value, without_secret, key) != value):
        by_name = "export it in this shell, and write ${oc.env:NAME}, or name the variable in launcher.secrets=[NAME]"
        fix = "export it on the nodes before Ray starts there" if options.launcher == "ray" else by_name
        raise refusal("A secret given as a setting would show in files, logs and process lists.", *keys, fix=fix)
