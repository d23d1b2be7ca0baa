"""The distinct examples of an evaluation, and how responses to them are sampled."""

import hashlib
import json
import math
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from amdllm.core.planning.draft import ROLLOUT
from amdllm.core.problems import Refusal, refusal
from amdllm.data.plan import SPLITS, TRAIN, VALIDATION
from amdllm.data.records import PROBLEM_OPTIONS, DataError, Reading, Record, RewardInput, UnreachableError
from amdllm.data.rows import PLAIN_SOURCE
from amdllm.data.sources import RowSource
from amdllm.evaluation.models import Run, setting
from amdllm.rewards.plan import needs_of
from amdllm.rewards.scorer import NEED_GROUND_TRUTH, Scorer

GIVE_DATA = "--data FILE, a hub dataset or builtin:gsm8k-test"
DEFAULT_SAMPLES, DEFAULT_MAX_TOKENS = 8, 1024
GREEDY_BELOW = 1e-5  # The temperature below which vLLM samples greedily.


@dataclass(frozen=True)
class Example:
    """A prompt with its ground truth. Rows that repeat both are one example."""

    row: int  # The first row that has it, from 1.
    key: str  # A hash of its content.
    messages: list[dict[str, Any]]
    reward_input: RewardInput
    images: list[Any]


@dataclass(frozen=True)
class EvaluationData:
    names: list[str]
    files: list[Path]
    examples: list[Example]
    rows: int
    plain_sources: set[str]  # The data sources that may fall back to the maths scorer.
    notes: list[str]
    has_text_prompts: bool
    has_numeric_truths: bool


@dataclass(frozen=True)
class Sampling:
    samples: int  # The responses to each example.
    ks: list[int]  # Each k of pass@k.
    temperature: float
    top_p: float
    top_k: int  # 0 is no limit.
    max_tokens: int
    seed: int

    def seeds(self, example: Example) -> list[int]:
        """A seed for each sample. It depends on the example's content, and not on the other examples or their order."""
        texts = (f"{self.seed} {example.key} {sample}" for sample in range(self.samples))
        return [int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) for text in texts]


def read_data(flags: Namespace, run: Run | None, scorer: Scorer) -> EvaluationData:
    """Read --data, or else the run's validation data."""
    reading, names = _read_options(flags, run, scorer), flags.data or _validation_files(run)
    examples, rows = dict[str, Example](), 0
    try:
        sources = [RowSource(_expanded(name), reading) for name in names]
        for rows, record in enumerate((record for source in sources for record in source), start=1):
            example = _example(
                rows, record, reading, reads_extra_info=not scorer.weights.keys() <= {*NEED_GROUND_TRUTH, "format"}
            )
            examples.setdefault(example.key, example)
    except DataError as cause:
        problem = cause.for_flags()
        raise Refusal(replace(problem, fix=GIVE_DATA) if isinstance(cause, UnreachableError) else problem) from None
    plain = {PLAIN_SOURCE}.union(*(source.plain_sources for source in sources))
    if not flags.data:  # The run's copy no longer shows which rows were plain, but the run could score them all.
        plain |= {example.reward_input.data_source for example in examples.values()}
    files = [path for source in sources for path in source.files]
    notes = list(dict.fromkeys(note for source in sources for note in source.notes))
    form = sources[0].has_text_prompts, sources[0].has_numeric_truths
    return EvaluationData(names, files, list(examples.values()), rows, plain, notes, *form)


def subsample(examples: list[Example], limit: float) -> list[Example]:
    """A fixed random subset, which a higher limit extends. The first rows would not do, as they may all be alike."""
    if math.isinf(limit):
        return examples
    chosen = sorted(examples, key=lambda example: example.key)[: int(limit)]
    return sorted(chosen, key=lambda example: example.row)


def choose_sampling(flags: Namespace, run: Run | None) -> Sampling:
    """Sample as the run's validation did, or as its rollout did if validation was greedy, which gives no pass@k."""
    section = f"{ROLLOUT}.val_kwargs" if setting(run, f"{ROLLOUT}.val_kwargs.temperature") else ROLLOUT
    temperature, top_p, top_k = (
        setting(run, f"{section}.{name}", default) if getattr(flags, name) is None else getattr(flags, name)
        for name, default in {"temperature": 1.0, "top_p": 1.0, "top_k": 0}.items()
    )
    is_greedy, highest_k = temperature < GREEDY_BELOW, max(flags.k or [1])
    default_samples = 1 if is_greedy else max(DEFAULT_SAMPLES, setting(run, f"{ROLLOUT}.val_kwargs.n", 1), highest_k)
    samples = flags.samples or default_samples
    if is_greedy and max(samples, highest_k) > 1:
        raise refusal("At temperature 0 every sample is the same.", fix="--temperature 1, or neither --samples nor --k")
    if highest_k > samples:
        raise refusal(f"pass@{highest_k} cannot be estimated from {samples} samples.", fix=f"--samples {highest_k}")
    ks = sorted({1, *(flags.k or [samples, *(2**power for power in range(samples.bit_length()))])})
    max_tokens = flags.max_tokens or setting(run, f"{ROLLOUT}.response_length", DEFAULT_MAX_TOKENS)
    return Sampling(samples, ks, 0.0 if is_greedy else temperature, top_p, max(top_k, 0), max_tokens, flags.seed)


def _read_options(flags: Namespace, run: Run | None, scorer: Scorer) -> Reading:
    """A run of `train` keeps its data in verl's schema, so only a run of `sft` needs its `prepare.*` keys again."""
    is_converted = bool(not flags.data and run and run.kind == "train")
    owner = None if flags.data or is_converted else run
    options = {name: setting(owner, f"prepare.{name}", getattr(Reading, name)) for name in PROBLEM_OPTIONS}
    options |= {name: value for name in PROBLEM_OPTIONS if (value := getattr(flags, name)) not in (None, [])}
    reading = Reading(**options, **needs_of(scorer), splits=SPLITS[VALIDATION])
    if not is_converted:
        return reading
    return replace(
        reading, prompt_key=setting(run, "data.prompt_key"), image_key=setting(run, "data.image_key", reading.image_key)
    )


def _validation_files(run: Run | None) -> list[str]:
    if run is None:
        raise refusal("No data is named, and only a run folder has validation data of its own.", fix=GIVE_DATA)
    if run.kind == "dpo":
        raise refusal(f"{run.name} validated on pairs, which have no ground truth.", fix=GIVE_DATA)
    if setting(run, "data.custom_cls.path"):
        raise refusal(f"{run.name} read its data with a custom dataset class.", fix=GIVE_DATA)
    if not (named := setting(run, VALIDATION)) or named == setting(run, TRAIN):
        raise refusal(f"{run.name} named no validation data apart from what it trained on.", fix=GIVE_DATA)
    return [run.locate(str(name)) for name in (named if isinstance(named, list) else [named])]


def _expanded(name: str) -> str:
    return str(Path.home() / name[2:]) if name.startswith("~/") else name


def _example(row: int, record: Record, reading: Reading, reads_extra_info: bool) -> Example:
    """Rows that differ only in `extra_info` get the same key, unless the scorer may read it."""
    fields = record.fields
    if media := [name for name in ("videos", "audios") if fields.get(name)]:
        raise DataError(record.place, f"has {media[0]}, and only text and images can be evaluated", GIVE_DATA)
    messages, source, truth = fields[reading.prompt_key], fields["data_source"], fields["reward_model"]["ground_truth"]
    content = json.dumps([[(message["role"], message["content"]) for message in messages], source, truth], default=str)
    extra_info = fields.get("extra_info") or {}
    if reads_extra_info and (extra := {name: value for name, value in extra_info.items() if name != "index"}):
        content += json.dumps(extra, default=str, sort_keys=True)
    if images := list(fields.get(reading.image_key) or ()):
        content += repr(images)
    key = hashlib.sha256(content.encode()).hexdigest()
    return Example(row, key, messages, RewardInput(record.place, source, truth, extra_info, messages), images)
