"""verl's row."""

from typing import Any

Row = dict[str, Any]


def verl_row(source: str, prompt: str, ground_truth: str, index: int, **extra_info: str) -> Row:
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": {"index": index, **extra_info},
    }
