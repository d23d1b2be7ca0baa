"""From the shapes of a log to those that vLLM will look up once its graphs are on."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from amdllm.tuned.gemm.aiter import padded_tokens
from amdllm.tuned.gemm.layers import GRAPH_SIZES
from amdllm.tuned.gemm.shape import HALF_PRECISION, LINEAR, GemmShape

Calls = Mapping[GemmShape, int]


@dataclass(frozen=True)
class Selection:
    calls: dict[GemmShape, int]
    left_out: dict[str, int]  # Shapes, by the reason.


def select_linear(calls: Calls) -> Selection:
    """A layer whose backward pass is in the log is the trainer's, but for the small batches that may be vLLM's."""
    is_of_training = any(shape.layout == "NT" for shape in calls)
    trained = {(shape.k, shape.n) for shape in calls if shape.layout == "NN"} if is_of_training else set()
    chosen, left_out = Counter[GemmShape](), Counter[str]()
    for shape, count in calls.items():
        if shape.dtype not in HALF_PRECISION or shape.out_dtype not in (shape.dtype, None):
            left_out["not 16-bit"] += 1
        elif shape.batch > 1:
            left_out["batched"] += 1
        elif is_of_training and (shape.layout != LINEAR or (shape[1:3] in trained and shape.tokens > GRAPH_SIZES[-1])):
            left_out["of the trainer"] += 1
        else:  # Another engine may store its weights the other way round.
            chosen[shape._replace(layout=LINEAR, out_dtype=shape.dtype)] += count
    return Selection(dict(chosen), dict(left_out))


def padded_to_graphs(calls: Calls, sizes: Sequence[int], heads: Collection[tuple[int, int]]) -> dict[GemmShape, int]:
    """`heads` holds the n and k of the output layer, which runs outside the graphs."""
    padded, sizes = Counter[GemmShape](), sorted(sizes)
    for shape, count in calls.items():
        index = len(sizes) if shape[1:3] in heads else bisect_left(sizes, shape.tokens)
        padded[shape._replace(tokens=sizes[index]) if index < len(sizes) else shape] += count
    return dict(padded)


def padded_for_aiter(calls: Calls, graph_sizes: Collection[int]) -> dict[GemmShape, int]:
    """One row of aiter's serves a range of token counts. A graph's own size is worth a row to itself."""
    padded = Counter[GemmShape]()
    for shape, count in calls.items():
        padded[shape if shape.tokens in graph_sizes else shape._replace(tokens=padded_tokens(shape.tokens))] += count
    return dict(padded)
