"""Follows a window along flattened axes, such as a `Conv1d` over the pixels of an image in raster order.

Only at the end of a row does it reach into the next one. As a layer it would do so everywhere, and a stack of such
layers would add a row each. So it makes no layer, and its elements are followed one by one up to the output.
"""

from dataclasses import replace

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codes, Positions
from rfcli.frontends.pytorch.trace.flow.stencils import IRREGULAR
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing


def runs_into_the_next_row(term: Term, anchor: Term, axis: int) -> bool:
    """Whether only some elements of a row reach into another row, and the term wraps around another axis."""
    others = [other for other, is_labelled in enumerate(anchor.labels_axis) if is_labelled and other != axis]
    if term.stencil != IRREGULAR or not others:
        return False
    reads, middle = _reads(term, anchor, axis), anchor.books[axis].length // 2
    windows = [positions for label, positions in reads if label == middle]
    return len(windows) > 1 and not _is_a_plain_scan(reads) and any(_wraps(term, anchor, other) for other in others)


def _is_a_plain_scan(reads: list[tuple[int, Positions]]) -> bool:
    """Whether each element reads from one end of the axis up to its own row at most. A stack of such adds no row."""
    end = max(read.last for _, read in reads)
    is_forward = all(read.first == 0 and read.last <= label for label, read in reads)
    return is_forward or all(read.last == end and read.first >= label for label, read in reads)


def _wraps(term: Term, anchor: Term, axis: int) -> bool:
    length = anchor.books[axis].length
    distances = (max(label - read.first, read.last - label) for label, read in _reads(term, anchor, axis))
    return term.books[axis].length == length and 2 * max(distances, default=0) >= length


def _reads(term: Term, anchor: Term, axis: int) -> list[tuple[int, Positions]]:
    """Lists the distinct pairs of an element's own position and what it reads."""
    labels, codes = np.broadcast_arrays(*(compact(absent_as_nothing(each, axis)) for each in (anchor, term)))
    counted, count = (labels >= 0) & (codes != NOTHING), anchor.books[axis].length
    pairs = (divmod(pair, count) for pair in np.unique(codes[counted] * np.int64(count) + labels[counted]).tolist())
    return [(label, term.books[axis].positions(code)) for code, label in pairs]


def by_rows_and_columns(dep_map: DependencyMap) -> DependencyMap | None:
    """Lets each element of an output read what its whole row does on one axis, and its whole column on the other.

    Returns None unless the map has such windows, and each axis has a dimension of its own.
    """
    axes = range(len(dep_map.terms[0].codes))
    own = [_dim_of(dep_map, axis) for axis in axes]
    taken = [dim for dim in own if dim is not None]
    windows = [term for term in dep_map.terms if term.stencil == IRREGULAR]
    is_mixed = any(set(varying(term.codes[axis])) & {*taken} - {own[axis]} for term in windows for axis in axes)
    if not is_mixed or len(set(taken)) < len(taken):
        return None

    def joined(term: Term, axis: int) -> Codes:
        codes = absent_as_nothing(term, axis)
        others = tuple(dim for dim in varying(codes) if dim != own[axis])
        return compact(term.books[axis].union(codes, others) if others else codes)

    terms = (
        replace(term, codes=tuple(joined(term, axis) for axis in axes)) if term in windows else term
        for term in dep_map.terms
    )
    return replace(dep_map, terms=tuple(terms), parts=None)


def _dim_of(dep_map: DependencyMap, axis: int) -> int | None:
    """Returns the dimension along which the axis moves the most, on a line through the middle of the tensor."""
    moves: dict[int, int] = {}
    for codes in (term.codes[axis] for term in dep_map.terms):
        for dim in varying(codes):
            line = codes[tuple(slice(None) if other == dim else size // 2 for other, size in enumerate(codes.shape))]
            moves[dim] = max(moves.get(dim, 0), len(np.unique(line)))
    return max(moves, key=moves.__getitem__, default=None)
