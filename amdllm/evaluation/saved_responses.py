"""Score responses that are already in files, for `amdllm score`."""

import os
from argparse import Namespace
from collections.abc import Generator
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

from amdllm.core.problems import Refusal, refusal
from amdllm.data.cells import plain_data
from amdllm.data.readers.parquet import in_batches
from amdllm.data.records import DataError, Reading, Record
from amdllm.data.responses import as_saved_response, form_of
from amdllm.data.sources import RowSource
from amdllm.rewards.config import Scoring
from amdllm.rewards.flags import GIVE_SCORER, default_timeout_s, scorer_from_flags
from amdllm.rewards.guard import FAILURE
from amdllm.rewards.plan import needs_of
from amdllm.rewards.pool import LoadError, ScorerPool, ScoringError
from amdllm.rewards.worker import Task

OPTIONS = ("response_column", "prompt_column", "answer_column", "encoding")
STDERR = 2  # Where a scorer's own prints go.


def score_files(flags: Namespace) -> Generator[dict[str, Any], None, None]:
    """Yield each row with the scorer's result. Every row is read first, so that a refusal comes before any output."""
    if not (scorer := scorer_from_flags(flags)):
        raise refusal("No scorer is named.", fix=GIVE_SCORER)
    options = {name: getattr(flags, name) for name in OPTIONS}
    reading = Reading(**options, **needs_of(scorer), shape="responses")
    try:
        sources = [RowSource(os.path.expanduser(name), reading) for name in flags.files]  # noqa: PTH111 (it never raises)
        plain_sources = {as_saved_response(row, reading)[1].data_source for each in sources for row in each.records()}
    except DataError as cause:
        raise Refusal(cause.for_flags()) from None
    scorer = replace(scorer, plain_sources=sorted(plain_sources)).for_data(
        *form_of(next(sources[0].records()), reading)
    )

    def scored(record: Record) -> dict[str, Any]:
        response, inputs = as_saved_response(record, reading)
        row = {name: value for name, value in plain_data(record.fields, record.place).items() if name != FAILURE}
        try:
            result = pool.score(inputs.call_with(response))
        except ScoringError as cause:
            return row | {"score": None, FAILURE: f"{record.place}: {cause}"}
        return row | result

    processes = Scoring().processes
    task = Task(scorer, flags.timeout or default_timeout_s(scorer), {})
    with (
        ScorerPool(task, processes, stdout=STDERR) as pool,
        ThreadPool(max(processes, scorer.max_calls or 0)) as threads,
    ):
        try:
            pool.load()
        except LoadError as cause:
            raise refusal(
                f"The scorer cannot be loaded: {cause}.", fix=f"remove that cause, or {GIVE_SCORER}"
            ) from None
        for batch in (batch for source in sources for batch in in_batches(source.records())):
            yield from threads.imap(scored, batch)
