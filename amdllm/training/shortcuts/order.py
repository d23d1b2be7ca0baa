"""An order of a step's samples in which a prompt's answers share a mini-batch and a rank.

verl gives each rank an equal run of the batch, and each mini-batch an equal run of every rank's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions


@dataclass(frozen=True)
class Row:
    index: int
    group: str
    prompt_tokens: int
    answer_tokens: int
    is_idle: bool = False


def deal(rows: Sequence[Row], mini_batch_size: int, ranks: int) -> list[int]:
    """Takes rows in the order of their mini-batches, and gives their indices in the order of the ranks."""
    hands = [_share_out(mini_batch, ranks) for mini_batch in _runs_of(rows, mini_batch_size)]
    return [row.index for rank in range(ranks) for hand in hands for row in hand[rank]]


def by_mini_batch(count: int, mini_batch_size: int, ranks: int) -> list[int]:
    """The positions in a dealt batch, in the order of their mini-batches."""
    return sorted(range(count), key=lambda position: position % (count // ranks) // (mini_batch_size // ranks))


def _runs_of(rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _share_out(rows: Sequence[Row], ranks: int) -> Sequence[Sequence[Row]]:
    """Groups stay whole if each rank can have as many. Otherwise each rank takes a run, which cuts few."""
    groups = [list(group) for _, group in groupby(rows, lambda row: row.group)]
    if len(groups) % ranks or len(set(map(len, groups))) > 1:
        return _runs_of(rows, len(rows) // ranks)
    hands = get_seqlen_balanced_partitions([_tokens(group) for group in groups], ranks, equal_size=True)
    return [[row for number in hand for row in groups[number]] for hand in hands]


def _tokens(group: Sequence[Row]) -> int:
    busy = [row for row in group if not row.is_idle]
    return max((row.prompt_tokens for row in busy), default=0) + sum(row.answer_tokens for row in busy)
