"""Cuts a signal into chunks, and feeds them to a function that hands a state on from call to call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")
State = TypeVar("State")


def spans_of(sizes: Sequence[int], length: int, overlap: int) -> list[range]:
    """Splits a signal into whole chunks, cycling through `sizes`. Consecutive chunks share `overlap` samples.

    >>> spans_of([4], length=11, overlap=1)
    [range(0, 4), range(3, 7), range(6, 10)]
    """
    starts = accumulate((size - overlap for size in cycle(sizes)), initial=0)
    borders = takewhile(lambda end: end + overlap <= length, starts)
    return [range(start, stop + overlap) for start, stop in pairwise(borders)]


def fed_in_chunks(
    step: Callable[[list[Tensor], State], tuple[Result, State]],
    state: State,
    tensors: Sequence[Tensor],
    time_dims: Sequence[int | None],
    spans: Iterable[range],
) -> Iterator[Result]:
    """Yields the result of `step(chunks, state)` for each span. A tensor without a time dimension is passed whole."""
    for span in spans:
        chunks = [
            tensor if dim is None else tensor.narrow(dim, span.start, len(span))
            for tensor, dim in zip(tensors, time_dims)
        ]
        result, state = step(chunks, state)
        yield result
