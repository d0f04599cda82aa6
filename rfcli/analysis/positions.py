"""The own position of each element of a tensor, as an array that broadcasts to it."""

from collections.abc import Sequence
from math import prod

import numpy as np

from rfcli.analysis.questions import Question
from rfcli.errors import RfcliError
from rfcli.network import LengthFunction
from rfcli.network.taint import Numbers

MOST_POSITIONS_IN_SETS = 1 << 14
"""A rule that excludes a position keeps a set of positions for each of them, so its memory grows quadratically."""


def along(values: Numbers, dim: int, rank: int) -> Numbers:
    return values.reshape([-1 if other == dim else 1 for other in range(rank)])


def steps_along(shape: Sequence[int], dim: int, inner: int = 1, outer: int = 1) -> Numbers:
    """Returns each element's step, where a step has `inner` elements, and all the steps come `outer` times.

    >>> steps_along((1, 8), 1, inner=2, outer=2).tolist()
    [[0, 0, 1, 1, 0, 0, 1, 1]]
    """
    return along(np.arange(shape[dim]) // inner % max(1, shape[dim] // (inner * outer)), dim, len(shape))


def due_samples(length_fn: LengthFunction, count: int) -> Numbers:
    """Returns the sample at which each output is due. No output is due before the first sample."""
    periods, phases = np.divmod(np.arange(count), len(length_fn.shortest))
    dues = np.array(list(map(length_fn.due, range(min(count, len(length_fn.shortest))))))
    return np.asarray(np.maximum(dues[phases] + periods * length_fn.advance, 0))


def grid_positions(
    shape: Sequence[int], dims: Sequence[int], grid: Sequence[int], *, is_cropped: bool = False
) -> Numbers | None:
    """Returns each element's place in the grid, row by row, if `dims` hold its axes; None if their sizes do not fit.

    They may hold the grid enlarged by whole factors, or with `is_cropped` its middle.

    >>> grid_positions((2, 2), (0, 1), (4, 4), is_cropped=True).tolist()
    [[5, 6], [9, 10]]
    """
    own = np.zeros((1,) * len(shape), int)
    for dim, size in zip(dims, grid):
        if is_cropped and shape[dim] < size:
            on_axis = np.arange(shape[dim]) + (size - shape[dim]) // 2
        elif shape[dim] % size == 0:
            on_axis = np.arange(shape[dim]) // (shape[dim] // size)
        else:
            return None
        own = own * size + along(on_axis, dim, len(shape))
    return own


def has_room_for_sets(question: Question, grid: Sequence[int]) -> bool:
    return not question.excludes or prod(grid) <= MOST_POSITIONS_IN_SETS


def require_room_for_sets(question: Question, grid: Sequence[int], name: str, option: str) -> None:
    if not has_room_for_sets(question, grid):
        limit = f"--blind-spot follows at most {MOST_POSITIONS_IN_SETS:,} positions, as in 128×128"
        raise RfcliError(f"{name}: {limit}, and the input has {'×'.join(map(str, grid))}. Give a smaller {option}")
