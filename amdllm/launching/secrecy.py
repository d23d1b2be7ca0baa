"""Settings end up in files, logs and process lists, so none may hold a secret."""

import os
import re

from amdllm.config.arguments import key_of
from amdllm.config.trees import flatten
from amdllm.hardware.variables import redact
from amdllm.launching.request import Request
from amdllm.problems import refusal

RAY_TOKEN = "RAY_AUTH_TOKEN"
_TOKENIZERS_OWN = re.compile(r"(bos|eos|pad|unk|sep|mask|stop)_token")
_SHORTEST_SECRET = 12  # A shorter value could be part of a path by chance.


def refuse_secrets(request: Request) -> None:
    for point in request.points:
        refuse_secrets(point)
    options, job = request.options, request.job
    written = flatten(job.config) | {stray.key: stray.value for stray in job.strays}
    settings = {key: written.get(key) for key in job.given}
    settings |= {key_of(word): word.partition("=")[2] for word in request.words if key_of(word) not in settings}
    settings |= flatten({"launcher": {"env": options.env, "resources": options.resources, "sbatch": options.sbatch}})
    settings |= {"launcher.setup": options.setup, "launcher.storage": options.storage}
    exported = [os.environ.get(name, "") for name in (*options.secrets, RAY_TOKEN)]
    known = [secret for secret in exported if len(secret) >= _SHORTEST_SECRET]
    if keys := sorted(key for key, value in settings.items() if _is_secret(key, value, known)):
        by_name = "export it in this shell, and name the variable in launcher.secrets=[NAME]"
        fix = "export it on the nodes before Ray starts there" if options.launcher == "ray" else by_name
        raise refusal("A secret given as a setting would show in files, logs and process lists.", *keys, fix=fix)


def _is_secret(key: str, value: object, known: list[str]) -> bool:
    name, text = key.rpartition(".")[2], str(value)
    if any(secret in text for secret in known):
        return True
    is_reference = "${" in text  # Such as ${oc.env:HF_TOKEN}, which the nodes fill in.
    return not is_reference and not _TOKENIZERS_OWN.fullmatch(name) and redact({name: value}) != {name: value}
