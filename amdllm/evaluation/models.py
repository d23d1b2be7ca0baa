"""The models to evaluate, and what a run folder says about how its model is prompted and scored."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from amdllm.core.config.compose import Job
from amdllm.core.planning.draft import MODEL, POLICY_PATH, ROLLOUT, Draft
from amdllm.core.problems import reading_fault, refusal
from amdllm.core.runs.documents import read_state
from amdllm.core.runs.periods import Period, read_periods
from amdllm.core.runs.sweeps import read_entries, state_of
from amdllm.core.secrets import STORED_REFERENCE, map_texts, reference_to
from amdllm.core.user_code import copy_folder
from amdllm.evaluation.config import MODELS
from amdllm.models.folders import model_of, require_generator

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Run:
    """A run folder of `train` or `sft`, which supplies the defaults of an evaluation."""

    name: str  # As it was typed.
    path: Path
    kind: str
    started_from: str  # Its initial model, as the user named it.
    config: Draft
    period: Period | None  # The last one, which trained the final model.

    def locate(self, stored: str) -> str:
        """Resolve a path from the run's config, although the run may have moved and the current folder differs."""
        original_dir = Path(self.config["run.dir"])
        if Path(stored).is_relative_to(original_dir):
            return str(self.path / Path(stored).relative_to(original_dir))
        resolved = Path(self.period.working_dir or "", stored) if self.period else Path(stored)
        return str(resolved) if os.access(resolved, os.F_OK) else stored

    def saved_code(self, key: str) -> tuple[str, Path] | None:
        """The original path of the user's code that this key names, and the folder with the run's copy of it."""
        content = self.period.experiment.contents.get(key) if self.period else None
        if content and (copy := self.path / copy_folder(content.checksum)).is_dir():
            return content.name, copy
        return None


def expand_sweeps(names: Sequence[str]) -> Iterator[str]:
    """Replace each sweep folder with its finished runs, the best first."""
    for name in names:
        if state_of(folder := _path(name)).get("kind") != "sweep":
            yield name
        elif finished := [entry for entry in read_entries(folder, "points") if _is_finished(folder / entry.folder)]:
            yield from (str(Path(name, entry.folder)) for entry in finished)
        else:
            raise refusal(f"The sweep in {name} has no finished run.", fix="run the sweep's command again to resume it")


def read_run(name: str) -> Run | None:
    """None for a bare model."""
    if not (stored := read_state(path := _path(name))).exists:
        return None
    fix = f"copy the run folder again, or give {path / 'model'} and --data"
    try:
        state = stored.require(fix=fix)
        config: Any = OmegaConf.create(_literal(dict(yaml.safe_load((path / "config.yaml").read_bytes()))))
        job = Job(path.name, config, frozenset(), frozenset(), {}, has_recipe=False, unknown_keys=[])
        if not isinstance(config.run.dir, str):
            raise ValueError("it names no run.dir")
        return Run(name, path, state["kind"], state["model"], Draft(job), next(reversed(read_periods(path)), None))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as cause:
        message = f"{getattr(cause, 'filename', None) or f'A file of {name}'} cannot be read: {reading_fault(cause)}."
        raise refusal(message, fix=fix) from None


def setting(run: Run | None, key: str, default: Any = None) -> Any:
    """A key's value in the run's config. `default` is for a null or missing key, and for no run."""
    value = run.config[key] if run else None
    value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return default if value is None else value


def _is_finished(run_dir: Path) -> bool:
    return state_of(run_dir).get("status") == "finished"


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (it never raises)


def _literal(tree: Any) -> Any:
    """Escape each ${ in a stored config. It is already resolved, so these are secrets, patterns or templates."""
    return map_texts(tree, lambda text, _: STORED_REFERENCE.sub(reference_to(r"\1"), text).replace("${", "\\${"))


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's weights are, and how it is prompted."""

    name: str
    source: str  # A folder, a hub name or builtin:tiny.
    run: Run | None = None
    staged: Path | None = None  # The run's overlay of the source, from which it started.
    tokenizer: str | None = None  # If it is not the model's own.
    template: str | None = None
    template_from: str | None = None  # For a base model: the trained model, whose chat template it uses.
    variables: dict[str, Any] = field(default_factory=dict)  # For the chat template.
    processor_options: dict[str, Any] = field(default_factory=dict)  # For images.
    trusts_code: bool = False
    dtype: str = "auto"


Pair = tuple[ModelSpec, ModelSpec | None]  # The second is the base.


def choose_pairs(flags: Namespace) -> list[Pair]:
    """Pair each model with its base: for a run the model that it started from, and otherwise the first one named."""
    specs = [_spec_of(name, MODELS, flags) for name in dict.fromkeys(expand_sweeps(flags.models))]
    if flags.no_base:
        return [(spec, None) for spec in specs]
    if flags.base is not None:
        base = _spec_of(flags.base, "--base", flags)
        return [(spec, base) for spec in specs]
    return [(spec, _base_of(spec, spec.run) if spec.run else specs[0]) for spec in specs]


def _spec_of(name: str, argument: str, flags: Namespace) -> ModelSpec:
    """`argument` is the flag or positional that gave the name, for refusals."""
    if not name.strip():
        raise refusal("A model has an empty name.", fix="give a run folder, a model's folder or a hub name")
    if "=" in name and not os.access(os.path.expanduser(name), os.F_OK):  # noqa: PTH111
        raise refusal(f"{name} does not exist, and this command takes no keys.", fix="give flags, as --help lists them")
    source = os.path.expanduser(model_of(name, argument))  # noqa: PTH111 (it never raises)
    require_generator(source, argument)
    run = read_run(name)
    variables, dtype = setting(run, "data.apply_chat_template_kwargs", {}), setting(run, f"{ROLLOUT}.dtype", "auto")
    template = setting(run, f"{MODEL}.custom_chat_template", variables.pop("chat_template", None))
    trusts_code = flags.trust_remote_code or any(
        setting(run, key) for key in (f"{MODEL}.trust_remote_code", "fit.model_args.trust_remote_code")
    )
    dtype = DTYPES.get(dtype, dtype)
    return ModelSpec(
        name, source, run, template=template, variables=variables, trusts_code=trusts_code, dtype=dtype,
        processor_options=setting(run, "data.mm_processor_kwargs", {}),
    )  # fmt: skip


def _base_of(trained: ModelSpec, run: Run) -> ModelSpec:
    source = run.locate(setting(run, POLICY_PATH) or setting(run, "model"))
    staged = Path(source) if Path(source).parent == run.path / "inputs" else None
    source = run.locate(os.path.expanduser(run.started_from)) if staged else source  # noqa: PTH111
    tokenizer = setting(run, f"{MODEL}.tokenizer_path")
    return replace(
        trained,
        name=run.started_from,
        source=source,
        run=None,
        staged=staged,
        tokenizer=tokenizer and run.locate(tokenizer),
        template_from=trained.source,
    )
