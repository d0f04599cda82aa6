"""Tracks the shape of the region that an element reads, where that region is not a full grid of rows by columns.

A term holds one set of positions for each axis. For a ring those are three rows and three columns, and only its
stencil says that the centre is missing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codebook, Codes, as_rows
from rfcli.network import SAME, Boxes, Gather, LocalStep, Reach, Step

_MOST_ELEMENTS, _MOST_SHAPES = 1 << 22, 1 << 10
"""Beyond these sizes, finding the stencil would cost more than the trace, so it is `IRREGULAR`."""
_MOST_SHAPES_IN_A_VOLUME = 64


class Stencil(NamedTuple):
    """Which combinations of its positions on the axes an element reads."""

    shape: tuple[int, ...]
    """Per axis, how many positions are read."""
    flags: bytes
    """A boolean array of that shape, as bytes: whether each combination of positions is read."""


IRREGULAR = Stencil((), b"")
"""Marks a term in which some combinations may not be read, but no single stencil says which."""


def stencil_of_union(
    books: Sequence[Codebook], codes: Sequence[Codes], present: NDArray[np.bool_], dims: tuple[int, ...]
) -> Stencil | None:
    """Returns the stencil of the union of the elements along `dims`; None if it has every combination."""
    along = [{dim for dim in dims if axis_codes.shape[dim] > 1} for axis_codes in codes]
    masked_along = {dim for dim in dims if present.shape[dim] > 1}
    lie_apart = sum(map(len, along)) == len(set().union(*along)) and not masked_along
    if lie_apart or sum(map(bool, along)) < 2:
        return None
    # An axis that does not vary along `dims` has the same set in each element, so it can be left out.
    if np.broadcast(present, *(axis_codes for axis_codes, mixed in zip(codes, along) if mixed)).size > _MOST_ELEMENTS:
        return IRREGULAR
    axes = [axis for axis, mixed in enumerate(along) if mixed]
    given, *spread = (as_rows(array, dims) for array in np.broadcast_arrays(present, *(codes[axis] for axis in axes)))
    rows = [np.where(given, array, np.int32(NOTHING)) for array in spread]
    alike = np.stack([_shift_invariant_keys(books[axis], row) for axis, row in zip(axes, rows)], -1)
    examples = list({alike[index][given[index]].tobytes(): index for index in np.flatnonzero(given.any(1))}.values())
    if len(examples) > (_MOST_SHAPES if len(books) < 3 else _MOST_SHAPES_IN_A_VOLUME):
        return IRREGULAR
    grids = [_grid([books[axis] for axis in axes], [row[index][given[index]] for row in rows]) for index in examples]
    if all(grid.all() for grid in grids):
        return None
    most = max(grid.size for grid in grids)  # The others have lost a part to the border.
    widest = [grid for grid in grids if grid.size == most]
    if widest[0].all() or not all(np.array_equal(grid, widest[0]) for grid in widest):
        return IRREGULAR
    sizes = dict(zip(axes, widest[0].shape))
    return Stencil(tuple(sizes.get(axis, 1) for axis in range(len(books))), widest[0].tobytes())


def _shift_invariant_keys(book: Codebook, rows: Codes) -> NDArray[np.int64]:
    """Returns keys that are equal for rows which differ only by a shift along the axis."""
    sets = [book.positions(code) for code in range(min(int(rows.min()), NOTHING), 0)]
    forms = {bits: index for index, bits in enumerate(dict.fromkeys([1, *(positions.bits for positions in sets)]))}
    # A negative code counts from the end of these tables.
    first = np.array(
        [*range(book.length), *(positions.first if positions.bits else book.length for positions in sets)]
    )[rows]
    form = np.array([*[0] * book.length, *(forms[positions.bits] for positions in sets)])[rows]
    return np.asarray((first - first.min(1, keepdims=True)) * len(forms) + form)


def _grid(books: Sequence[Codebook], elements: Sequence[Codes]) -> NDArray[np.bool_]:
    """Marks what some elements read, on a grid of just the rows and columns that any of them reads."""
    are_single = np.all([codes >= 0 for codes in elements], 0)
    singles = [codes[are_single] for codes in elements]
    others = [
        [book.positions(code).as_array() for book, code in zip(books, element)]
        for element in set(zip(*(codes[~are_single].tolist() for codes in elements)))
    ]
    lines = [np.unique(np.concatenate(arrays)) for arrays in zip(singles, *others)]
    grid = np.zeros(list(map(len, lines)), bool)
    grid[tuple(map(np.searchsorted, lines, singles))] = True
    for element in others:
        grid[np.ix_(*map(np.searchsorted, lines, element))] = True
    return grid


def boxes_of(stencil: Stencil | None, steps: Sequence[Step]) -> Boxes | None:
    """Returns the steps for each row of a stencil; () if no boxes are needed, and None if it does not fit `steps`."""
    if stencil is None or sum(step.reach == Reach.LOCAL and step != SAME for step in steps) < 2:
        return ()
    if stencil == IRREGULAR or any(size not in (1, len(_taps(step))) for step, size in zip(steps, stencil.shape)):
        return None
    flags = np.frombuffer(stencil.flags, bool).reshape(stencil.shape)
    return tuple(
        tuple(
            step if size == 1 else _with_only_taps(step, ranks) for step, size, ranks in zip(steps, stencil.shape, row)
        )
        for row in rows_of(flags)
    )


def rows_of(flags: NDArray[np.bool_]) -> Iterator[list[list[int]]]:
    """Yields each row of a kernel that has taps, as its indices along each dimension."""
    for row in np.argwhere(flags.any(-1)).tolist():
        yield [*([index] for index in row), np.flatnonzero(flags[tuple(row)]).tolist()]


def _taps(step: Step) -> list[int]:
    """Returns the sources of output 0 if the step has the same window at every output; otherwise an empty list."""
    return sorted(step.sources(0)) if isinstance(step, LocalStep) and step.cycle[0] == 1 else []


def _with_only_taps(step: Step, ranks: Sequence[int]) -> Step:
    """Returns a step that keeps only the taps with these indices."""
    assert isinstance(step, LocalStep)
    taps = _taps(step)
    return Gather((tuple(taps[rank] for rank in ranks),), step.cycle[1], None)
