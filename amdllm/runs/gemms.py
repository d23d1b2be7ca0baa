"""What is printed of dense GEMMs."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from amdllm.tuned.gemm.census import Census
from amdllm.tuned.gemm.ranking import estimated_us
from amdllm.tuned.gemm.shape import GemmShape


def print_ranking(
    console: Console, top: Sequence[GemmShape], calls: Mapping[GemmShape, int], census: Census | None, platform: str
) -> None:
    """Without a census, the calls are a model's."""
    total_us = sum(count * estimated_us(shape, platform) for shape, count in calls.items())
    rows = {}
    for shape in top:
        us, count = estimated_us(shape, platform), calls[shape]
        shown = f"{count:,}" if not census or census.is_counted(shape) else "?"
        rows[shape] = [shown, f"{us:,.1f}", f"{count * us / total_us:.1%}"]
    _print_table(console, ["calls" if census else "calls a pass", "µs a call", "of the time"], rows)
    console.print(f"{len(top):,} of {len(calls):,} shapes. Times are estimates, from the peak rates of an {platform}.")


def _print_table(console: Console, titles: Sequence[str], rows: Mapping[GemmShape, Sequence[str]]) -> None:
    columns = [Column(title, justify="right", overflow="fold") for title in ("tokens", "n", "k", "dtype", *titles)]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for shape, cells in rows.items():
        table.add_row(*map(str, shape[:3]), ", ".join(filter(None, (shape.dtype, shape.traits))), *cells)
    if rows:
        console.print(table, soft_wrap=False)
