"""GSM8K's question-and-answer records, turned into the rows that verl's own preprocessing makes."""

import re
from collections.abc import Iterable
from pathlib import Path

from amdllm.data.reader import DataError, Record
from amdllm.data.rows import Row, verl_row

SOURCE = "openai/gsm8k"  # verl picks its scorer by this name.
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
_FINAL_ANSWER = re.compile(r"####\s*(-?\d[\d,]*(?:\.\d+)?)\s*$")


def fetch(split: str) -> Path:
    """From the hub on first use, and from its cache afterwards."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(SOURCE, f"main/{split}-00000-of-00001.parquet", repo_type="dataset"))


def convert(records: Iterable[Record]) -> list[Row]:
    return [_convert(record, index) for index, record in enumerate(records)]


def _convert(record: Record, index: int) -> Row:
    question, answer = record.text("question"), record.text("answer")
    final = _FINAL_ANSWER.search(answer)
    if not final:
        raise DataError(f"{record.place}, field 'answer'", "does not end in '#### <number>'")
    truth = final[1].replace(",", "")
    return verl_row(SOURCE, f"{question} {INSTRUCTION}", truth, index, question=question, answer=answer)
